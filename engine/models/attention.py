"""Grouped-query attention and multi-head latent attention (MLA)."""

import torch
from torch import Tensor

from engine.models.architecture import Architecture, MLAConfig
from engine.models.layout import Region
from engine.models.linear import Linear
from engine.models.mixer import Mixer, RopeTable
from engine.models.model import Regions
from engine.models.shard import Part, fused_rows
from engine.models.weight_loader import WeightLoader, WeightSource
from engine_kernels.metadata import TokenGroups
from engine_kernels.weights import Matrix, dequantize

_LATENT_EPS = 1e-6


class Attention(Mixer):
    """`inputs` is the width of its input, if that is not the hidden size."""

    def __init__(
        self, arch: Architecture, loader: WeightLoader, module: str, layer: int, inputs: int = 0
    ) -> None:
        self._arch, self._ops, self._kv = arch, loader.ops, f"kv{layer}"
        self._window = arch.window if layer in arch.windowed_layers else 0
        self._scale = arch.attention_scale or arch.head_dim**-0.5
        self._context = loader.shard.context
        own = loader.shard.attention_heads(arch.num_attention_heads, arch.num_key_value_heads)
        self._heads = heads = {"q": own[0].size, "k": own[1].size}
        queries, keys = (part.times(arch.head_dim) for part in own)
        self._gate_width = queries.size * arch.attention_gate
        parts = {"q": queries.total * (1 + arch.attention_gate), "k": keys.total, "v": keys.total}
        parts = {"qkv": sum(parts.values())} if arch.fused else parts
        outputs = {f"{module}.{name}_proj": count for name, count in parts.items()}
        rows = (
            _gates_first(queries, keys, arch.head_dim)
            if arch.attention_gate
            else fused_rows(queries, keys, keys)
        )
        self._qkv = Linear(loader, inputs or arch.hidden_size, outputs, arch.qkv_bias, rows)
        outputs = {f"{module}.{arch.names.attention_out}": arch.hidden_size}
        self.out = Linear(loader, queries, outputs, arch.out_bias)

        def read_norms(source: WeightSource) -> Tensor:
            suffix = f"{arch.names.head_norm}.weight"
            norms = [
                source.checkpoint.take(f"{module}.{name}_{suffix}", arch.head_dim).repeat(n, 1)
                for name, n in heads.items()
            ]
            return torch.cat(norms).to(self._ops.device, torch.float32) + arch.norm_offset

        self._norms = loader.load(read_norms) if arch.head_norms else None
        self._sinks = None
        if arch.attention_sinks:
            self._sinks = loader.vector(f"{module}.sinks", own[0].total, rows=own[0].span)

    def page_regions(self, page_size: int) -> list[Region]:
        width = self._ops.kv_width(self._arch.head_dim)
        block = self._heads["k"], 2, page_size, width
        return [Region(self._kv, self._ops.kv_dtype, block, self._window)]

    def __call__(
        self, x: Tensor, regions: Regions, rope: RopeTable, loras: TokenGroups | None
    ) -> Tensor:
        ops, arch, kv = self._ops, self._arch, regions[self._kv]
        qkv, gate = self._qkv(x, loras), None
        if self._gate_width:
            gate, qkv = qkv.tensor_split([self._gate_width], dim=1)
        if self._norms is not None:
            ops.head_norm(qkv, self._norms, arch.rms_norm_eps)
        batch = rope.batch_of(self._kv)
        queries = ops.rope_and_store(qkv, rope.table, kv, self._context.for_storing(batch))
        x = self._context.attention(
            ops, queries, kv, batch, self._scale, self._window, arch.attention_softcap, self._sinks
        )
        return x if gate is None else ops.multiply(x, gate, "sigmoid")


def _gates_first(queries: Part, keys: Part, head_dim: int) -> Tensor:
    """The rows of gates, queries, keys and values. q_proj has each head's gate after its query."""
    q, k, v = torch.arange(2 * (queries.total + keys.total)).tensor_split(
        [-2 * keys.total, -keys.total]
    )
    q, gate = (part.flatten()[queries.span] for part in q.view(-1, 2, head_dim).unbind(1))
    return torch.cat([gate, q, k[keys.span], v[keys.span]])


def rotary_order(width: int, interleaved: bool) -> Tensor:
    """The kernels pair a head's halves, where an interleaved rope pairs neighbours."""
    return torch.arange(width).view(-1, 2).T.flatten() if interleaved else torch.arange(width)


def rotated_last(by_head: Tensor, width: int) -> Tensor:
    """Flatten [heads, size] so that the rotated ends of all heads lie side by side, at the end."""
    return torch.cat([by_head[:, :-width].flatten(), by_head[:, -width:].flatten()])


class LatentAttention(Mixer):
    """MLA with absorbed weights. Pages hold one compressed latent for all heads.

    kv_b_proj is applied to the queries and the results, so cached latents are never expanded.
    """

    def __init__(
        self, arch: Architecture, latent: MLAConfig, loader: WeightLoader, module: str, layer: int
    ) -> None:
        self._arch, self._latent, self._ops = arch, latent, loader.ops
        self._kv, self._context = f"kv{layer}", loader.shard.context
        hidden, heads, rank = arch.hidden_size, arch.num_attention_heads, latent.kv_lora_rank
        nope_dim, rope_dim = latent.qk_nope_head_dim, arch.head_dim
        self._heads, _ = loader.shard.attention_heads(heads, heads)

        pairs = rotary_order(rope_dim, latent.rope_interleave)
        by_head = torch.arange(heads * (nope_dim + rope_dim)).view(heads, -1)[self._heads.span]
        order = rotated_last(by_head[:, [*range(nope_dim), *(nope_dim + pairs).tolist()]], rope_dim)

        self._q_a = None
        if size := latent.q_lora_rank:
            q_a = Linear(loader, hidden, {f"{module}.q_a_proj": size}, arch.qkv_bias)
            self._q_a = q_a, loader.vector(f"{module}.q_a_layernorm.weight", size)
        name = f"{module}.q_b_proj" if size else f"{module}.q_proj"
        self._q_proj = Linear(
            loader, size or hidden, {name: heads * (nope_dim + rope_dim)}, order=order
        )
        order = torch.cat([torch.arange(rank), rank + pairs])
        outputs = {f"{module}.kv_a_proj_with_mqa": rank + rope_dim}
        self._kv_a_proj = Linear(loader, hidden, outputs, arch.qkv_bias, order)
        self._norm = loader.vector(f"{module}.kv_a_layernorm.weight", rank)

        def expansion(source: WeightSource, of_keys: bool) -> Matrix:
            size = heads * (nope_dim + latent.v_head_dim)
            both = dequantize(source.weight(f"{module}.kv_b_proj", size, rank))
            both = both.unflatten(0, (heads, -1))[self._heads.span]
            return self._ops.stack(list(both[:, :nope_dim].mT if of_keys else both[:, nope_dim:]))

        self._absorb = loader.load(lambda source: expansion(source, of_keys=True))
        self._expand = loader.load(lambda source: expansion(source, of_keys=False))
        outputs = {f"{module}.o_proj": hidden}
        self.out = Linear(loader, self._heads.times(latent.v_head_dim), outputs, arch.out_bias)

    def page_regions(self, page_size: int) -> list[Region]:
        width = self._latent.kv_lora_rank + self._arch.head_dim
        return [Region(self._kv, self._ops.kv_dtype, (page_size, width))]

    def __call__(
        self, x: Tensor, regions: Regions, rope: RopeTable, loras: TokenGroups | None
    ) -> Tensor:
        kv = regions[self._kv]
        queries, rotated = self._project_and_store(x, self._query_input(x, loras), kv, rope, loras)
        weights, scale = (self._absorb, self._expand), self._arch.attention_scale or 1.0
        return self._context.latent_attention(
            self._ops, queries, rotated, kv, rope.batch, weights, self._heads.size, scale
        )

    def _query_input(self, x: Tensor, loras: TokenGroups | None) -> Tensor:
        if not self._q_a:
            return x
        q_a, norm = self._q_a
        return self._ops.rms_norm(q_a(x, loras), norm, _LATENT_EPS)

    def _project_and_store(
        self, x: Tensor, q_input: Tensor, kv: Tensor, rope: RopeTable, loras: TokenGroups | None
    ) -> tuple[Tensor, Tensor]:
        """Store the step's latents. Returns the queries' plain parts, and their rotated parts."""
        ops, heads, rank = self._ops, self._heads.size, self._latent.kv_lora_rank
        compressed = self._kv_a_proj(x, loras)
        latent = ops.rms_norm(compressed[:, :rank], self._norm, _LATENT_EPS)
        queries, split = self._q_proj(q_input, loras), heads * self._latent.qk_nope_head_dim
        batch = self._context.for_storing(rope.batch)
        rotated = ops.rope_and_store_latent(
            queries[:, split:], latent, compressed[:, rank:], rope.table, kv, batch
        )
        return queries[:, :split], rotated
