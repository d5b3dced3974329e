"""Launching attention: once for a batch's decodes, and once for its prefills."""

import math

import torch
from torch import Tensor

from engine_kernels.cuda import tiling
from engine_kernels.cuda.attention_kernels import attend, merge
from engine_kernels.cuda.tiling import MAX_WAYS, Chip, power_of_two
from engine_kernels.ops import Batch

NO_WINDOW = 2**30


def attention(
    chip: Chip,
    queries: Tensor,
    kv: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    _, kv_heads, _, page_size, head_size = kv.shape
    tokens, heads = queries.shape[0], queries.shape[1] // head_size
    sequences, group = batch.lengths.shape[0], heads // kv_heads
    out = queries.new_empty(queries.shape)

    def launch(decoding: bool) -> None:
        if decoding:
            first, rows = 0, batch.decodes * heads
            tile = tiling.decode_tile(group, head_size, kv.dtype)
            programs = batch.decodes * kv_heads
            split = tiling.decode_split(chip, programs)
        else:
            first, rows = batch.decodes, (tokens - batch.decodes) * heads
            tile = tiling.prefill_tile(chip, head_size, kv.dtype)
            # An upper bound: each sequence may end in a partial tile.
            programs = (rows // kv_heads // tile.rows + sequences - first) * kv_heads
            split = tiling.prefill_split(chip, programs)

        shared_rows = rows if split.ways > 1 else 0
        parts = out.new_empty((shared_rows, split.ways, head_size), dtype=torch.float32)
        log_totals = parts.new_empty((shared_rows, split.ways))
        part_counts = batch.lengths.new_empty(shared_rows)
        attend[(programs, split.ways)](
            out,
            parts,
            log_totals,
            part_counts,
            queries,
            kv,
            batch.query_starts,
            batch.lengths,
            batch.page_starts,
            batch.pages,
            queries.stride(0),
            kv.stride(0),
            first,
            sequences,
            min(window or NO_WINDOW, NO_WINDOW),
            split.shortest // tile.keys,
            SCALE=scale * math.log2(math.e),
            SOFTCAP=softcap * math.log2(math.e),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_SIZE=head_size,
            PAGE_SIZE=page_size,
            DECODING=decoding,
            ROWS=tile.rows,
            KEYS=tile.keys,
            DIMS=power_of_two(head_size),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )
        if shared_rows:
            merge[(rows,)](
                out,
                parts,
                log_totals,
                part_counts,
                first * heads,
                split.ways,
                HEAD_SIZE=head_size,
                DIMS=power_of_two(head_size),
                MAX_WAYS=MAX_WAYS,
                num_warps=2,
                enable_fp_fusion=True,
            )

    if batch.decodes:
        launch(decoding=True)
    if batch.decodes < sequences:
        launch(decoding=False)
    return out
