"""The CPU backend's operations that write and read KV pages."""

from math import gcd

from torch import Tensor

from engine_kernels.cpu import attention, kv_quant, rope_store
from engine_kernels.cpu import latent as latents
from engine_kernels.cpu.launcher import Launcher
from engine_kernels.cpu.online_softmax import TALL
from engine_kernels.metadata import Batch
from engine_kernels.ops import ceil_div


def _optional(operand: Tensor | None, like: Tensor) -> tuple[int, Tensor]:
    """Whether it is there, and a pointer of its type either way."""
    return (0, like) if operand is None else (1, operand)


class AttentionOps(Launcher):
    def rope_and_store(self, qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        kv_heads, page_size, head_size = kv.shape[1], kv.shape[3], self.head_size(kv)
        heads = qkv.shape[1] // head_size - 2 * kv_heads
        where = batch.positions, batch.slots, kv, kv.stride(0)
        shape = heads, kv_heads, page_size, head_size, rope.shape[1]
        operands = qkv, qkv.stride(0), rope, *where, *shape, *self._kv_encoding(kv)
        self._for_rows(rope_store.rope_and_store, qkv, *operands)
        return qkv[:, : heads * head_size]

    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        kv_heads, page_size, head_size = kv.shape[1], kv.shape[3], self.head_size(kv)
        group = queries.shape[1] // (kv_heads * head_size)
        if group > attention.MAX_ROWS or head_size > attention.MAX_HEAD_SIZE:
            raise ValueError(f"no CPU kernel for {group} heads of size {head_size} to a KV head")
        out = self._empty(*queries.shape)
        tile_tokens = self._tile_tokens(batch.longest_query, kv_heads, group)
        ahead = (batch.lengths, 0) if batch.lookahead is None else (batch.lookahead, 1)
        if window and batch.lookahead is not None:  # an item's rows share one size of window
            tile_tokens = 1
        tiles = ceil_div(batch.longest_query, tile_tokens)
        items = kv_heads * (batch.decodes + (batch.lengths.shape[0] - batch.decodes) * tiles)
        common = batch.common_pages
        sharing = (batch.lengths, 0) if common is None else (common, self._pool.threads)
        self._launch(
            attention.attention,
            items,
            *(queries, queries.stride(0), kv, kv.stride(0)),
            *(batch.query_starts, batch.lengths, batch.page_starts, batch.pages, out, *ahead),
            *(*sharing, batch.decodes, tiles, tile_tokens, kv_heads, group, page_size, head_size),
            *(*self._kv_encoding(kv), *_optional(sinks, out), *_optional(batch.log_sum_exp, out)),
            *(window, float(scale), float(softcap)),
        )
        return out

    def rope_and_store_latent(
        self, queries: Tensor, latent: Tensor, key: Tensor, rope: Tensor, kv: Tensor, batch: Batch
    ) -> Tensor:
        key_size = key.shape[1]
        self._for_rows(
            latents.rope_and_store,
            queries,
            *(queries, queries.stride(0), latent, latent.stride(0), key, key.stride(0)),
            *(rope, batch.positions, batch.slots, kv, kv.stride(0)),
            *(queries.shape[1] // key_size, kv.shape[1], latent.shape[1], key_size),
        )
        return queries

    def latent_attention(
        self, queries: Tensor, rotated: Tensor, kv: Tensor, batch: Batch, heads: int, scale: float
    ) -> Tensor:
        _, page_size, size = kv.shape
        if size > latents.MAX_SLOT_SIZE:
            raise ValueError(f"no CPU kernel for a latent and key of size {size}")
        out, key_size = self._empty(*queries.shape), rotated.shape[1] // heads
        each = ceil_div(len(queries) * heads, self._pool.threads * TALL) * TALL
        run_rows = min(latents.MAX_ROWS, each)
        decode_runs = ceil_div(heads, run_rows)
        runs = ceil_div(batch.longest_query * heads, run_rows)
        self._launch(
            latents.attention,
            batch.decodes * decode_runs + (len(batch.lengths) - batch.decodes) * runs,
            *(queries, queries.stride(0), rotated, rotated.stride(0), kv, kv.stride(0)),
            *(batch.query_starts, batch.lengths, batch.page_starts, batch.pages, out),
            *(*_optional(batch.lookahead, batch.lengths), *_optional(batch.log_sum_exp, out)),
            *(batch.decodes, decode_runs, runs, run_rows),
            *(heads, page_size, size - key_size, key_size, float(scale)),
        )
        return out

    def _kv_encoding(self, kv: Tensor) -> tuple[int, int]:
        """The elements that a key or a value takes, and the kind of code if they are bytes."""
        return kv.shape[4], kv_quant.KINDS[self.kv_format] if self.kv_format else 0

    def _tile_tokens(self, tokens: int, kv_heads: int, group: int) -> int:
        """As many as fit in an item, unless that would share a short chunk out unevenly."""
        threads, fewest = self._pool.threads, ceil_div(TALL, group)
        cuts = min(threads // gcd(threads, kv_heads), ceil_div(4 * threads, kv_heads))
        return min(attention.MAX_ROWS // group, ceil_div(tokens, cuts * fewest) * fewest)
