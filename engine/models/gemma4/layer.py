"""A layer of Gemma 4: attention, an MLP that may have experts beside it, and a per-layer input."""

from torch import Tensor

from engine.models.architecture import Architecture, Gemma4Config, MoEConfig
from engine.models.decoder_layer import DecoderLayer
from engine.models.gemma4.attention import Gemma4Attention, kv_source
from engine.models.layout import ROUTED_EXPERTS
from engine.models.linear import Linear
from engine.models.mixer import Mixer, RopeTable
from engine.models.mlp import FusedMoE, Mlp
from engine.models.model import Regions
from engine.models.weight_loader import WeightLoader, WeightSource
from engine_kernels.metadata import Batch, TokenGroups


class Gemma4Layer(DecoderLayer):
    """`attend` and then `feed_forward` take the place of a call. They leave no `hidden` to add."""

    _mixer: Mixer
    _mlp: Mlp

    def __init__(
        self,
        arch: Architecture,
        config: Gemma4Config,
        loader: WeightLoader,
        index: int,
        module: str = "",
    ) -> None:
        self._config, module = config, module or f"{arch.prefix}layers.{index}"
        super().__init__(arch, loader, index, module)
        hidden, size, ops = arch.hidden_size, config.hidden_size_per_layer_input, loader.ops
        self._per_layer_columns = slice(index * size, (index + 1) * size)
        self._experts = arch.experts and _Experts(arch, arch.experts, loader, module, index)
        if self._experts:
            self._mlp_norm = loader.vector(f"{module}.post_feedforward_layernorm_1.weight", hidden)
        if size:
            self._gate = Linear(loader, hidden, {f"{module}.per_layer_input_gate": size})
            self._projection = Linear(loader, size, {f"{module}.per_layer_projection": hidden})
            self._input_norm = loader.vector(f"{module}.post_per_layer_input_norm.weight", hidden)
        name, where = f"{module}.layer_scalar", (ops.device, ops.activation_dtype)
        self._scalar = loader.load(lambda s: s.checkpoint.take(name, 1).to(*where, copy=True))

    def _load_parts(self, loader: WeightLoader, module: str) -> tuple[Mixer, Mlp]:
        arch, config, index = self._arch, self._config, self.index
        attention = Gemma4Attention(arch, config, loader, f"{module}.self_attn", index)
        doubled = config.use_double_wide_mlp and kv_source(arch, config, index) != index
        return attention, Mlp(arch, loader, f"{module}.mlp", arch.intermediate_size * (1 + doubled))

    def attend(
        self, residual: Tensor, regions: Regions, rope: RopeTable, loras: TokenGroups | None
    ) -> Tensor:
        """Returns what attention adds to `residual`."""
        x = self._ops.rms_norm(residual, self._pre_norms[0], self._arch.rms_norm_eps)
        x = self._mixer.out(self._mixer(x, regions, rope, loras), loras)
        self._shard.all_reduce(x)
        return self._postprocess(x, 0)

    def feed_forward(
        self,
        residual: Tensor,
        attended: Tensor,
        per_layer_inputs: Tensor | None,
        regions: Regions,
        batch: Batch,
        loras: TokenGroups | None,
    ) -> Tensor:
        """Returns the layer's output."""
        ops, eps = self._ops, self._arch.rms_norm_eps
        x = self._mlp(ops.rms_norm(residual, self._pre_norms[1], eps, add=attended), loras)
        self._shard.all_reduce(x)
        routed = None
        if self._experts:
            x = ops.rms_norm(x, self._mlp_norm, eps)
            routed, topk_ids = self._experts(residual, batch, loras)
            ops.store_routing(topk_ids, regions[f"{ROUTED_EXPERTS}{self.index}"], batch)
        ops.add(residual, ops.rms_norm(x, self._post_norms[1], eps, add=routed))
        if per_layer_inputs is not None:
            own = per_layer_inputs[:, self._per_layer_columns]
            x = ops.multiply(own, self._gate(residual, loras), "gelu_pytorch_tanh")
            ops.add(residual, ops.rms_norm(self._projection(x, loras), self._input_norm, eps))
        return ops.multiply(residual, self._scalar.expand(len(residual), 1), "identity")


class _Experts(FusedMoE):
    """The router and the experts each normalize the residual, and each expert has a scale."""

    def __init__(
        self, arch: Architecture, experts: MoEConfig, loader: WeightLoader, layer: str, index: int
    ) -> None:
        super().__init__(arch, experts, loader, layer, index)
        self._shard, hidden = loader.shard, arch.hidden_size

        def read_router_norm(source: WeightSource) -> Tensor:
            scale = source.checkpoint.take(f"{layer}.router.scale", hidden)
            return scale.to(self._ops.device).float() * hidden**-0.5

        self._router_norm = loader.load(read_router_norm)
        self._scales = loader.vector(f"{layer}.router.per_expert_scale", experts.count)
        self._pre_norm = loader.vector(f"{layer}.pre_feedforward_layernorm_2.weight", hidden)
        self._post_norm = loader.vector(f"{layer}.post_feedforward_layernorm_2.weight", hidden)

    def __call__(self, x: Tensor, batch: Batch, loras: TokenGroups | None) -> tuple[Tensor, Tensor]:
        ops, eps = self._ops, self._arch.rms_norm_eps
        logits = ops.linear(ops.rms_norm(x, self._router_norm, eps), self._router)
        topk_ids, topk_weights = ops.route(logits, self._routing, None)
        ops.call_in_order(self._scale_weights, topk_ids, topk_weights)
        x = ops.rms_norm(x, self._pre_norm, eps)
        rows, groups = self._local.run(ops, self._run_experts, x, topk_ids, batch)
        routed = ops.combine(rows, groups, topk_weights)
        self._shard.all_reduce(routed)
        return ops.rms_norm(routed, self._post_norm, eps), topk_ids

    def _scale_weights(self, topk_ids: Tensor, topk_weights: Tensor) -> None:
        topk_weights.mul_(self._scales[topk_ids])
