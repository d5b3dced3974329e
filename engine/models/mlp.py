"""The gated MLP, alone and as a mixture of experts."""

from collections.abc import Callable

from torch import Tensor

from engine.errors import EngineError
from engine.models.architecture import Architecture, Experts
from engine.models.linear import Linear
from engine.models.loader import Loader, Source
from engine_kernels.ops import Groups, Ops, Routing
from engine_kernels.weights import Matrix, Weight


def _activation(shape: Architecture, ops: Ops) -> Callable[[Tensor], Tensor]:
    return ops.silu_mul if shape.activation == "silu" else ops.gelu_mul


class Mlp:
    def __init__(self, shape: Architecture, loader: Loader, module: str, inner: int) -> None:
        parts = {"gate_up": 2 * inner} if shape.fused else {"gate": inner, "up": inner}
        outputs = {f"{module}.{name}_proj": count for name, count in parts.items()}
        self._gate_up = Linear(loader, shape.hidden_size, outputs, shape.mlp_bias)
        self._down = Linear(
            loader, inner, {f"{module}.down_proj": shape.hidden_size}, shape.mlp_bias
        )
        self._activate = _activation(shape, loader.ops)

    def __call__(self, x: Tensor, adapters: Groups | None) -> Tensor:
        return self._down(self._activate(self._gate_up(x, adapters)), adapters)


class Mixture:
    def __init__(self, shape: Architecture, experts: Experts, loader: Loader, layer: str) -> None:
        self._experts, self._ops = experts, loader.ops
        self._module = module = f"{layer}.{experts.module}"
        hidden, inner = shape.hidden_size, experts.moe_intermediate_size
        self._rule = Routing(
            *(experts.num_experts_per_tok, experts.sigmoid, experts.norm_topk_prob),
            *(experts.routed_scaling_factor, experts.n_group, experts.topk_group),
        )
        self._router = loader.exact_matrix(f"{module}.{experts.router}", experts.count, hidden)
        self._bias = None
        if experts.sigmoid:
            name = f"{module}.{experts.router}.e_score_correction_bias"
            self._bias = loader.vector(name, experts.count)
        self._gate_up = loader.hold(lambda source: self._stack(source, True, inner, hidden))
        self._down = loader.hold(lambda source: self._stack(source, False, hidden, inner))
        self._activate = _activation(shape, loader.ops)
        self._shared = None
        if experts.shared_size:
            self._shared = Mlp(shape, loader, f"{module}.shared_experts", experts.shared_size)

    def __call__(self, x: Tensor, adapters: Groups | None) -> tuple[Tensor, Tensor]:
        """The result, and each token's experts."""
        ops = self._ops
        choices, shares = ops.route(ops.linear(x, self._router), self._rule, self._bias)
        groups = ops.group(choices, self._experts.count)
        rows = ops.grouped_linear(ops.take(x, groups.sources), self._gate_up, groups)
        rows = ops.grouped_linear(self._activate(rows), self._down, groups)
        shared = self._shared(x, adapters) if self._shared else None
        return ops.mix(rows, groups, shares, into=shared), choices

    def _stack(self, source: Source, first: bool, outputs: int, inputs: int) -> Matrix:
        """The experts' first product or their second, as each family stores them."""
        module, count = self._module, self._experts.count
        weights: list[Weight]
        if self._experts.router == "router.layer":
            name = f"{module}.{'input' if first else 'output'}_linear"
            whole = source.checkpoint.take(f"{name}.weight", count, (1 + first) * outputs, inputs)
            weights = [source.quantizer.shrink(name, weight) for weight in whole]
        else:
            names = ("w1", "w3", "w2")
            if self._experts.module == "mlp":
                names = ("gate_proj", "up_proj", "down_proj")
            parts = names[:2] if first else names[2:]
            weights = [
                source.joined(
                    {f"{module}.experts.{index}.{part}": outputs for part in parts}, inputs
                )
                for index in range(count)
            ]
        if len({getattr(weight, "format", None) for weight in weights}) > 1:
            raise EngineError(f"the experts of {module} must be quantized alike")
        return self._ops.stack(weights)
