"""One layer of the native decoder: a mixer and an MLP, or only one of the two."""

import torch
from torch import Tensor

from engine.models.architecture import Architecture, DeltaNetConfig, Mamba2Config, ShortConvConfig
from engine.models.attention import Attention, LatentAttention
from engine.models.gpt_oss_moe import GptOssMoE
from engine.models.layout import ROUTED_EXPERTS, Region
from engine.models.mixer import Mixer, RopeTable
from engine.models.mlp import FusedMoE, Mlp
from engine.models.model import Regions
from engine.models.recurrent import GatedDeltaNet, Mamba2, ShortConv
from engine.models.sparse_attention import SparseAttention
from engine.models.weight_loader import WeightLoader
from engine_kernels.metadata import TokenGroups


class DecoderLayer:
    """Takes and returns (residual, hidden). Only `rms_norm` may read `hidden`, and adds the two.

    `module` is its name in the checkpoint, if that does not follow from its index.
    """

    def __init__(
        self, arch: Architecture, loader: WeightLoader, index: int, module: str = ""
    ) -> None:
        self._arch, self._ops, self.index = arch, loader.ops, index
        self._shard = loader.shard
        self.windowed = index in arch.windowed_layers
        module = module or f"{arch.prefix}layers.{index}"
        norms = list(arch.names.layer_norms)
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * arch.post_norms
        scales = [
            loader.vector(f"{module}.{name}.weight", arch.hidden_size, arch.norm_offset)
            for name in norms
        ]
        self._pre_norms = scales[::2] if arch.post_norms else scales
        self._post_norms = scales[1::2] if arch.post_norms else []
        untouched = not arch.post_norms and arch.residual_scale == 1  # by `_postprocess`
        self._feeds_norm = untouched and self._shard.world_size == 1
        self._mixer, self._mlp = self._load_parts(loader, module)

    def _load_parts(
        self, loader: WeightLoader, module: str
    ) -> tuple[Mixer | None, Mlp | FusedMoE | None]:
        where = self._arch, loader, module, self.index
        return _load_mixer(*where), _load_mlp(*where)

    def page_regions(self, page_size: int) -> list[Region]:
        """Pages also store each token's routed experts, so that a cache hit can report them."""
        own_tokens = page_size // self._shard.context.ranks
        regions = self._mixer.page_regions(own_tokens) if self._mixer else []
        if experts := self._arch.experts_in(self.index):
            block = page_size, experts.num_experts_per_tok
            regions.append(Region(f"{ROUTED_EXPERTS}{self.index}", torch.int16, block))
        return regions

    def state_regions(self) -> list[Region]:
        return self._mixer.state_regions() if self._mixer else []

    def __call__(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        regions: Regions,
        rope: RopeTable,
        loras: TokenGroups | None,
        logits_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """With `logits_indices`, only those rows are returned."""
        ops, eps = self._ops, self._arch.rms_norm_eps
        rows = self._shard.token_rows(residual.shape[0])
        if self._mixer:
            x = rows.rms_norm(ops, residual, self._pre_norms[0], eps, hidden)
            x = self._mixer(x, regions, rope, loras)
            if logits_indices is not None and not isinstance(self._mlp, FusedMoE) and not loras:
                # The other rows have updated the mixer's regions, so they can skip the last MLP.
                x, residual = ops.take(x, logits_indices), rows.take(ops, residual, logits_indices)
                logits_indices, rows = None, self._shard.all_rows
            for_norm = self._feeds_norm and logits_indices is None
            out = self._mixer.out.for_norm if for_norm else self._mixer.out
            hidden = self._postprocess(rows.reduce(out, x, loras), 0)
        if self._mlp:
            x = rows.rms_norm(ops, residual, self._pre_norms[-1], eps, hidden)
            if isinstance(self._mlp, Mlp):
                for_norm = self._feeds_norm and logits_indices is None
                down = self._mlp.down.for_norm if for_norm else self._mlp.down
                x = rows.reduce(down, self._mlp.up(x, loras), loras)
            else:
                x, topk_ids = self._mlp(rows.arrived(x), rope.batch, loras)
                ops.store_routing(topk_ids, regions[f"{ROUTED_EXPERTS}{self.index}"], rope.batch)
                x = rows.sum(x)
            hidden = self._postprocess(x, 1)
        assert hidden is not None
        if logits_indices is not None:
            return rows.take(ops, residual, logits_indices), rows.take(ops, hidden, logits_indices)
        return residual, hidden

    def _postprocess(self, hidden: Tensor, half: int) -> Tensor:
        if self._post_norms:
            hidden = self._ops.rms_norm(hidden, self._post_norms[half], self._arch.rms_norm_eps)
        if self._arch.residual_scale != 1:
            self._ops.scale(hidden, self._arch.residual_scale)
        return hidden


def _load_mixer(arch: Architecture, loader: WeightLoader, layer: str, index: int) -> Mixer | None:
    if index in arch.mlp_only_layers:
        return None
    module = f"{layer}.{arch.names.recurrent}"
    match arch.recurrent_in(index):
        case DeltaNetConfig() as config:
            return GatedDeltaNet(arch, config, loader, module, index)
        case Mamba2Config() as config:
            return Mamba2(arch, config, loader, module, index)
        case ShortConvConfig() as config:
            return ShortConv(arch, config, loader, module, index)
    module = f"{layer}.{arch.names.attention}"
    if arch.latent and arch.indexer:
        return SparseAttention(arch, arch.latent, arch.indexer, loader, module, index)
    if arch.latent:
        return LatentAttention(arch, arch.latent, loader, module, index)
    return Attention(arch, loader, module, index)


def _load_mlp(
    arch: Architecture, loader: WeightLoader, layer: str, index: int
) -> Mlp | FusedMoE | None:
    if index in arch.mixer_only_layers:
        return None
    if experts := arch.experts_in(index):
        return (GptOssMoE if experts.swiglu else FusedMoE)(arch, experts, loader, layer, index)
    return Mlp(arch, loader, f"{layer}.{arch.names.mlp}", arch.intermediate_size)
