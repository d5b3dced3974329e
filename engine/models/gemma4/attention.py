"""Gemma 4's attention, which normalizes its values too, and may read another layer's KV."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.models.architecture import Architecture, Gemma4Config
from engine.models.layout import Region
from engine.models.linear import Linear
from engine.models.mixer import Mixer, RopeTable
from engine.models.model import Regions
from engine.models.rope import Rope
from engine.models.shard import Part
from engine.models.weight_loader import WeightLoader, WeightSource
from engine_kernels.metadata import TokenGroups


def kv_source(arch: Architecture, config: Gemma4Config, layer: int) -> int:
    """The layer that stores the KV which this one reads."""
    storing = range(min(layer + 1, arch.num_hidden_layers - config.num_kv_shared_layers))
    windowed = layer in arch.windowed_layers
    return max(index for index in storing if (index in arch.windowed_layers) == windowed)


class Gemma4Attention(Mixer):
    def __init__(
        self,
        arch: Architecture,
        config: Gemma4Config,
        loader: WeightLoader,
        module: str,
        layer: int,
    ) -> None:
        self._ops, self._context, self._eps = loader.ops, loader.shard.context, arch.rms_norm_eps
        windowed, source = layer in arch.windowed_layers, kv_source(arch, config, layer)
        self._kv, self._stores, self._window = (
            f"kv{source}",
            source == layer,
            arch.window * windowed,
        )
        rope, size = arch.ropes()[windowed]
        kv_heads = arch.num_key_value_heads if windowed else config.num_global_key_value_heads
        queries, keys = loader.shard.attention_heads(arch.num_attention_heads, kv_heads)
        self._block = keys.size, self._ops.kv_width(size)

        order = _rotated_first(rope, size)
        projected, rows = {"q": queries}, [_rows(queries, order, 0)]
        if self._stores:
            projected["k"] = keys
            rows.append(_rows(keys, order, queries.total))
            if windowed or not config.attention_k_eq_v:
                projected["v"] = keys
            last = sum(part.total for part in projected.values()) - keys.total
            rows.append(_rows(keys, torch.arange(size), last))
        else:  # published checkpoints have these, though nothing reads them
            loader.checkpoint.skip(f"{module}.k_", f"{module}.v_")
        outputs = {f"{module}.{name}_proj": part.total * size for name, part in projected.items()}
        self._qkv = Linear(loader, arch.hidden_size, outputs, arch.qkv_bias, torch.cat(rows))
        outputs = {f"{module}.o_proj": arch.hidden_size}
        self.out = Linear(loader, queries.times(size), outputs, arch.out_bias)

        def read_norms(weights: WeightSource) -> Tensor:
            def norm(name: str, heads: Part) -> Tensor:
                scale = weights.checkpoint.take(f"{module}.{name}_norm.weight", size)[order]
                return scale.to(self._ops.device, torch.float32).repeat(heads.size, 1)

            norms = [norm("q", queries)]
            if self._stores:
                norms += [norm("k", keys), norms[0].new_ones(keys.size, size)]
            return torch.cat(norms)

        self._norms = loader.load(read_norms)

    def page_regions(self, page_size: int) -> list[Region]:
        heads, width = self._block
        region = Region(self._kv, self._ops.kv_dtype, (heads, 2, page_size, width), self._window)
        return [region] if self._stores else []

    def __call__(
        self, x: Tensor, regions: Regions, rope: RopeTable, loras: TokenGroups | None
    ) -> Tensor:
        ops, kv, batch = self._ops, regions[self._kv], rope.batch_of(self._kv)
        if not self._window and batch.lookahead is not None:  # full attention is always causal
            batch = replace(batch, lookahead=None)
        qkv = self._qkv(x, loras)
        ops.head_norm(qkv, self._norms, self._eps)
        written, own = kv if self._stores else kv[:, :0], self._context.for_storing(batch)
        queries = ops.rope_and_store(qkv, rope.table, written, own)
        return self._context.attention(ops, queries, kv, batch, 1.0, self._window)


def _rotated_first(rope: Rope, size: int) -> Tensor:
    """An order of channels: the kernels rotate a head's first ones, and Gemma some of each half."""
    halves, pairs = torch.arange(size).view(2, -1), rope.width(size) // 2
    return torch.cat([halves[:, :pairs].flatten(), halves[:, pairs:].flatten()])


def _rows(heads: Part, order: Tensor, first_head: int) -> Tensor:
    """The rows of these heads in the fused weight."""
    starts = (first_head + torch.arange(heads.start, heads.stop)) * len(order)
    return (starts[:, None] + order).flatten()
