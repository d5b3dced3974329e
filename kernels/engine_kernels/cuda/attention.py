"""Launching attention: once for a batch's decodes, and once for its prefills.

`invariant_attention` gives a row the same bits in any batch. `attention_kernels` does not, and is
free to cut a sequence's keys wherever that balances the work.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine_kernels.cuda import tiling
from engine_kernels.cuda.attention_kernels import attend, merge
from engine_kernels.cuda.cascade_attention import cascade_attend
from engine_kernels.cuda.invariant_attention import attend_in_segments
from engine_kernels.cuda.segments import fold_parts
from engine_kernels.cuda.tiling import Gpu, HeadConfig, SplitKV, Tile, is_first_launch, power_of_two
from engine_kernels.metadata import Batch
from engine_kernels.ops import ceil_div
from engine_kernels.weights import Format

NO_WINDOW = 2**30
LOG2_E = math.log2(math.e)


def paged_heads(
    queries: Tensor, kv: Tensor, size: int, kind: Format | None, scale: float, softcap: float
) -> HeadConfig:
    _, kv_heads, _, page_size, width = kv.shape
    group, dims = queries.shape[1] // (size * kv_heads), power_of_two(size)
    return HeadConfig(
        kv_heads, group, size, dims, page_size, width, scale * LOG2_E, softcap * LOG2_E, kind
    )


def latent_heads(queries: Tensor, kv: Tensor, heads: int, scale: float) -> HeadConfig:
    (_, page_size, width), size = kv.shape, queries.shape[1] // heads
    shape = HeadConfig(1, heads, size, power_of_two(size), page_size, width, scale * LOG2_E)
    return replace(shape, rotated=width - size, rotated_dims=max(power_of_two(width - size), 16))


class _Partials(NamedTuple):
    """Buffers for the partial results of split-KV attention, one for each row and split."""

    sums: Tensor
    statistics: Tensor
    """Each one's total weight: its logarithm, or if invariant, itself and its maximum."""
    counts: Tensor
    prefixes: Tensor
    """[decodes, 2]: the keys that cascade attention covered, and its number of partial results."""


class Attention:
    """The launches of one call."""

    def __init__(
        self,
        gpu: Gpu,
        heads: HeadConfig,
        queries: Tensor,
        rotated: Tensor | None,
        kv: Tensor,
        batch: Batch,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> None:
        self._chip, self._heads, self._batch = gpu, heads, batch
        self._queries, self._rotated, self._kv = queries, rotated, kv
        self._window = min(window or NO_WINDOW, NO_WINDOW)
        self._sinks = sinks
        self._out = queries.new_empty(queries.shape)

    def run(self) -> Tensor:
        if self._batch.decodes:
            self._decodes()
        if self._batch.decodes < len(self._batch.lengths):
            self._prefills()
        return self._out

    def _tile(self, kind: tiling.Kind) -> Tile:
        return tiling.choose_tile(self._chip, kind, self._heads, self._queries.dtype)

    def _decodes(self) -> None:
        heads, batch, tile = self._heads, self._batch, self._tile("decode")
        programs = batch.decodes * heads.kv * ceil_div(heads.group, tile.rows)
        split = tiling.decode_split(self._chip, heads, programs)
        sharing = batch.common_pages is not None and 1 < batch.decodes <= tiling.MAX_SHARING_DECODES
        sharing &= tiling.can_share(heads)
        if heads.invariant:
            slots = tiling.segment_slots(heads, batch.decodes)
        else:
            slots = split.splits + tiling.MAX_SHARED_RUNS * sharing
        parts = self._parts(batch.decodes, slots)
        kind = "shared", self._chip, heads, self._queries.dtype
        if sharing or (tiling.can_share(heads) and is_first_launch(*kind)):
            self._shared_prefixes(self._tile("shared"), parts, batch.decodes * sharing)
        self._attend(tile, programs, split, parts, decoding=True, cascaded=sharing)

    def _prefills(self) -> None:
        heads, batch, tile = self._heads, self._batch, self._tile("prefill")
        tokens, sequences = len(self._queries) - batch.decodes, len(batch.lengths) - batch.decodes
        # An upper bound: each sequence may end in a partial tile.
        programs = (tokens * heads.group // tile.rows + sequences) * heads.kv
        split = tiling.prefill_split(self._chip, heads, programs)
        parts = self._parts(tokens, split.splits)
        self._attend(tile, programs, split, parts, decoding=False, cascaded=False)

    def _parts(self, tokens: int, slots: int) -> _Partials:
        rows = tokens * self._heads.kv * self._heads.group if slots > 1 else 0
        sums = self._out.new_empty((rows, slots, self._heads.size), dtype=torch.float32)
        statistics = sums.new_empty(rows, slots, 1 + self._heads.invariant)
        ints = self._batch.lengths.new_empty
        return _Partials(sums, statistics, ints(rows), ints(self._batch.decodes, 2))

    def _shared_prefixes(self, tile: Tile, parts: _Partials, decodes: int) -> None:
        heads, batch, num_sms = self._heads, self._batch, self._chip.num_sms
        runs_wanted = ceil_div(2 * num_sms, heads.kv)
        # Upper bounds: a group has two decodes or more, and a tile's last run may be short.
        tiles = decodes // 2 + ceil_div(decodes, tile.rows // heads.group)
        runs = min(runs_wanted + tiles, tiles * tiling.MAX_SHARED_RUNS)
        cascade_attend[(runs * heads.kv,)](
            parts.sums,
            parts.statistics,
            parts.prefixes,
            self._queries,
            self._kv,
            batch.lengths if batch.common_pages is None else batch.common_pages,
            batch.lengths,
            batch.page_starts,
            batch.pages,
            self._queries.stride(0),
            self._kv.stride(0),
            decodes,
            self._window,
            parts.sums.shape[1],
            runs_wanted,
            ceil_div(tiling.LEAST_SHARED_SAVING * num_sms, heads.kv),
            HEADS=heads,
            ROWS=tile.rows,
            KEYS=tile.keys,
            MAX_DECODES=tiling.MAX_SHARING_DECODES,
            MAX_RUNS=tiling.MAX_SHARED_RUNS,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=not heads.invariant,
        )

    def _attend(
        self,
        tile: Tile,
        programs: int,
        split: SplitKV,
        parts: _Partials,
        decoding: bool,
        cascaded: bool,
    ) -> None:
        heads, batch, rotated = self._heads, self._batch, self._rotated
        first, (rows, slots, _) = 0 if decoding else batch.decodes, parts.sums.shape
        (attend_in_segments if heads.invariant else attend)[(programs, split.splits)](
            self._out,
            *parts,
            self._queries,
            rotated,
            self._kv,
            None if decoding else batch.lookahead,
            batch.query_starts,
            batch.lengths,
            batch.page_starts,
            batch.pages,
            self._queries.stride(0),
            0 if rotated is None else rotated.stride(0),
            self._kv.stride(0),
            first,
            len(batch.lengths),
            self._window,
            split.shortest // tile.keys,
            slots,
            int(cascaded),
            HEADS=heads,
            DECODING=decoding,
            sinks=self._sinks,
            log_sum_exp=batch.log_sum_exp,
            ROWS=tile.rows,
            KEYS=tile.keys,
            **{"SKIPS_MASKS": tile.skips_masks and not decoding} if heads.invariant else {},
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
            enable_fp_fusion=not heads.invariant,
        )
        if rows:
            (fold_parts if heads.invariant else merge)[(rows,)](
                self._out,
                *parts[:3],
                first * heads.kv * heads.group,
                slots,
                HEAD_SIZE=heads.size,
                DIMS=heads.dims,
                sinks=self._sinks,
                log_sum_exp=batch.log_sum_exp,
                QUERY_HEADS=1 if self._sinks is None else len(self._sinks),
                num_warps=max(heads.dims // 64, 2),
                enable_fp_fusion=not heads.invariant,
            )
