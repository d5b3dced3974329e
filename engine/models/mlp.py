"""The MLP, alone and as a mixture of experts."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from engine.models.architecture import Architecture, MoEConfig
from engine.models.checkpoint import Checkpoint
from engine.models.linear import Linear
from engine.models.shard import LocalExperts, Part, fused_rows
from engine.models.weight_loader import (
    WeightLoader,
    WeightSource,
    are_alike,
    shard_weight,
    stack_experts,
)
from engine_kernels.metadata import Batch, Routing, TokenGroups
from engine_kernels.weights import Matrix, Weight


def _up_parts(arch: Architecture) -> int:
    """The up projection, and the gate if there is one."""
    return 1 if arch.activation == "relu2" else 2


class Mlp:
    """Given `stacks` of experts, its weights are the last of each."""

    def __init__(
        self,
        arch: Architecture,
        loader: WeightLoader,
        module: str,
        width: int,
        stacks: Sequence[Matrix | None] = (None, None),
    ) -> None:
        self._ops, self._activation = loader.ops, arch.activation
        *ups, down = ("gate_up_proj", "down_proj") if arch.fused else arch.names.mlp_projections
        outputs = {f"{module}.{name}": _up_parts(arch) * width // len(ups) for name in ups}
        own = loader.shard.intermediate(width)
        rows = fused_rows(*[own] * _up_parts(arch))
        self._gate_up = Linear(loader, arch.hidden_size, outputs, arch.mlp_bias, rows, stacks[0])
        outputs = {f"{module}.{down}": arch.hidden_size}
        self.down = Linear(loader, own, outputs, arch.mlp_bias, stack=stacks[1])

    @property
    def has_lora(self) -> bool:
        return bool(self._gate_up.lora or self.down.lora)

    def __call__(self, x: Tensor, loras: TokenGroups | None) -> Tensor:
        return self.down(self.up(x, loras), loras)

    def up(self, x: Tensor, loras: TokenGroups | None) -> Tensor:
        """The input of `down`."""
        if self._activation != "relu2":
            return self._gate_up.gated(x, loras, self._activation)
        x = self._gate_up(x, loras)
        return self._ops.multiply(x, x, "relu")


class FusedMoE:
    """A shared expert that is like the routed ones may be stacked after them, and run with them."""

    def __init__(
        self, arch: Architecture, experts: MoEConfig, loader: WeightLoader, layer: str, index: int
    ) -> None:
        self._arch, self._experts, self._ops = arch, experts, loader.ops
        self._module = module = f"{layer}.{experts.module}" if experts.module else layer
        self._local = loader.shard.experts(experts, index)
        hidden = arch.hidden_size
        self._routing = Routing(
            *(experts.num_experts_per_tok, experts.sigmoid, experts.norm_topk_prob),
            *(experts.routed_scaling_factor, experts.n_group, experts.topk_group),
        )
        router = f"{module}.{experts.router}"
        self._router = loader.unquantized_matrix(router, experts.count, hidden)
        self._bias = None
        if experts.sigmoid and experts.score_bias:
            self._bias = loader.vector(f"{module}.{experts.score_bias}", experts.count)
        whole, self._latent = Part.of(experts.latent_size or hidden), None
        if size := experts.latent_size:
            self._latent = (
                Linear(loader, hidden, {f"{module}.fc1_latent_proj": size}),
                Linear(loader, size, {f"{module}.fc2_latent_proj": hidden}),
            )
        self._inputs, self._shared_module = whole, f"{layer}.{experts.shared_module}"
        self._stacks_shared = self._can_stack_shared(loader)
        self._with_shared = replace(self._routing, shared_expert=True)
        self._gate_up = loader.load(lambda source: self._stack(source, gate_up=True))
        self._down = loader.load(lambda source: self._stack(source, gate_up=False))
        self._local.set_weights(self._gate_up, self._down)
        self._local.set_function(self._run_experts, whole.total)
        self._shared = self._shared_gate = None
        if experts.shared_size:
            stacks = (self._gate_up, self._down) if self._stacks_shared else (None, None)
            self._shared = Mlp(arch, loader, self._shared_module, experts.shared_size, stacks)
        if experts.shared_gate:
            self._shared_gate = Linear(loader, hidden, {f"{module}.shared_expert_gate": 1})

    def __call__(self, x: Tensor, batch: Batch, loras: TokenGroups | None) -> tuple[Tensor, Tensor]:
        """Returns the result, and each token's routed experts."""
        ops = self._ops
        # An adapter needs the shared expert by itself. Other tokens get the same bits either way.
        fused = self._stacks_shared and not (loras and self._shared and self._shared.has_lora)
        routing = self._with_shared if fused else self._routing
        topk_ids, topk_weights = ops.route(self._router_logits(x), routing, self._bias)
        inputs, stacked = self._latent[0](x, loras) if self._latent else x, self._stacks_shared
        rows, groups = self._local.run(ops, self._run_experts, inputs, topk_ids, batch, stacked)
        if fused:
            return ops.combine(rows, groups, topk_weights), topk_ids[:, :-1]
        shared = self._shared(x, loras) if self._shared else None
        if shared is not None and self._shared_gate:
            shared = ops.multiply(shared, self._shared_gate(x, loras), "sigmoid")
        if not self._latent:
            return ops.combine(rows, groups, topk_weights, into=shared), topk_ids
        routed = self._latent[1](ops.combine(rows, groups, topk_weights), loras)
        if shared is not None:
            ops.add(routed, shared)
        return routed, topk_ids

    def _router_logits(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self._router)

    def _run_experts(self, x: Tensor, groups: TokenGroups) -> Tensor:
        ops, activation = self._ops, self._arch.activation
        if activation == "relu2":
            rows = ops.grouped_linear(ops.take(x, groups.token_rows), self._gate_up, groups)
            rows = ops.multiply(rows, rows, "relu")
        else:
            rows = ops.gated_experts(x, self._gate_up, groups, activation)
        return ops.grouped_linear(rows, self._down, groups)

    def _can_stack_shared(self, loader: WeightLoader) -> bool:
        arch, experts = self._arch, self._experts
        if (
            not self._ops.fuses_shared_expert
            or experts.shared_size != experts.moe_intermediate_size
            or any((experts.shared_gate, experts.latent_size, arch.mlp_bias, arch.fused))
            or type(self._local) is not LocalExperts  # Expert parallelism moves experts about.
        ):
            return False
        source = WeightSource(loader.checkpoint, loader.quantizer)
        return not loader.quantizer.identity or all(
            are_alike(
                [*self._read_routed(source, gate_up, [0]), self._read_shared(source, gate_up)]
            )
            for gate_up in (True, False)
        )

    def _stack(self, source: WeightSource, gate_up: bool) -> Matrix:
        """Load the experts' gate and up projections, or their down projections."""
        weights = self._read_routed(source, gate_up, self._local.expert_ids)
        if self._stacks_shared:
            weights.append(self._read_shared(source, gate_up))
        return stack_experts(self._ops, weights, self._module)

    def _outputs_and_inputs(self, gate_up: bool) -> tuple[Part, Part]:
        width = self._local.intermediate
        return (width, self._inputs) if gate_up else (self._inputs, width)

    def _read_shared(self, source: WeightSource, gate_up: bool) -> Weight:
        (outputs, inputs), names = (
            self._outputs_and_inputs(gate_up),
            self._arch.names.mlp_projections,
        )
        parts = names[:-1] if gate_up else names[-1:]
        sizes = {f"{self._shared_module}.{part}": outputs.total for part in parts}
        return source.joined(sizes, inputs, fused_rows(*[outputs] * len(parts)))

    def _read_routed(
        self, source: WeightSource, gate_up: bool, expert_ids: Sequence[int]
    ) -> list[Weight]:
        module, (outputs, inputs) = self._module, self._outputs_and_inputs(gate_up)
        count = _up_parts(self._arch) if gate_up else 1
        rows = fused_rows(*[outputs] * count)
        weights: list[Weight]
        if stacked := self._stacked_name(source, gate_up):
            name = stacked.removesuffix(".weight")
            size = self._experts.count, count * outputs.total, inputs.total
            whole = _take_stack(source.checkpoint, stacked, *size)
            quantized = (source.quantizer.quantize(name, whole[index]) for index in expert_ids)
            weights = [shard_weight({name: weight}, inputs, rows) for weight in quantized]
        else:
            names = self._arch.names.mlp_projections
            if self._experts.module == "block_sparse_moe":
                names = ("w1", "w3", "w2")
            parts = names[:-1] if gate_up else names[-1:]
            modules = (
                {f"{module}.experts.{index}.{part}": outputs.total for part in parts}
                for index in expert_ids
            )
            weights = [source.joined(sizes, inputs, rows) for sizes in modules]
        return weights

    def _stacked_name(self, source: WeightSource, gate_up: bool) -> str | None:
        """The tensor that has this projection of all experts, if the checkpoint has such a one."""
        if self._experts.router == "router.layer":
            if f"{self._module}.experts.0.w2.weight" in source.checkpoint:  # as from a GGUF file
                return None
            return f"{self._module}.{'input' if gate_up else 'output'}_linear.weight"
        up = "gate_up_proj" if _up_parts(self._arch) == 2 else "up_proj"
        name = f"{self._module}.experts.{up if gate_up else 'down_proj'}"
        return name if name in source.checkpoint else None


def _take_stack(checkpoint: Checkpoint, name: str, count: int, outputs: int, inputs: int) -> Tensor:
    """Qwen3-VL publishes its experts transposed. As in transformers, only the shape tells."""
    if inputs != outputs and checkpoint.shape_of(name) == (count, inputs, outputs):
        return checkpoint.take(name, count, inputs, outputs).mT.contiguous()
    return checkpoint.take(name, count, outputs, inputs)
