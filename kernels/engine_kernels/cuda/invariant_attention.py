"""Paged causal attention that gives a row the same bits in any batch, as a decode or a prefill.

Rows and tiles are as in `attention_kernels`. A tile's keys are cut into pieces along the bounds of
`segments`. The first piece is any number of segments, which its program folds as it goes. Each
other piece is one segment. `fold_parts` then carries on the same fold over the pieces.
"""

import triton
import triton.language as tl

from engine_kernels.cuda.attention_kernels import locate_tile
from engine_kernels.cuda.invariant_softmax import (
    add_block,
    begin_segment,
    end_segment,
    load_queries,
    next_segment,
)
from engine_kernels.cuda.online_softmax import within
from engine_kernels.cuda.segments import (
    empty_state,
    fold,
    natural_log,
    normalized,
    segment_of,
    segment_start,
    sink_weight,
    store_part,
)


@triton.jit(
    do_not_specialize=[
        *("lookahead", "query_starts", "lengths", "page_starts", "pages"),
        *("first", "sequences", "window", "shortest_run", "part_slots", "cascaded"),
    ]
)
def attend_in_segments(
    out: tl.tensor,
    parts: tl.tensor,
    statistics: tl.tensor,
    part_counts: tl.tensor,
    prefixes: tl.tensor,
    queries: tl.tensor,
    rotated: tl.tensor | None,
    kv: tl.tensor,
    lookahead: tl.tensor | None,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    query_stride: tl.tensor,
    rotated_stride: tl.tensor,
    page_stride: tl.tensor,
    first: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    shortest_run: tl.tensor,
    part_slots: tl.tensor,
    cascaded: tl.tensor,
    HEADS: tl.constexpr,
    DECODING: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    sinks: tl.tensor | None = None,
    log_sum_exp: tl.tensor | None = None,
) -> None:
    """Attend one tile to its first piece, or to a share of the others.

    A row has `part_slots` for its pieces, and a prefill has a program for each. If `cascaded`,
    `prefixes` says which segments `cascade_attend` has done.
    """
    KV_HEADS: tl.constexpr = HEADS.kv
    GROUP: tl.constexpr = HEADS.group
    HEAD_SIZE: tl.constexpr = HEADS.size
    kv_head = tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if DECODING:
        TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
        tile = tl.program_id(0) // KV_HEADS
        sequence, first_row = tile // TILES, tile % TILES * ROWS
        first_token, tokens = sequence, 1
        keys_done = tl.load(prefixes + 2 * sequence, cascaded > 0, 0)
    else:
        keys_done = 0
        # A prompt's last tiles see the most keys, so they go first.
        tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
        sequence, first_row = locate_tile(tile, query_starts, first, sequences, GROUP, ROWS)
        first_token = tl.load(query_starts + sequence)
        tokens = tl.load(query_starts + sequence + 1) - first_token
        if first_row >= tokens * GROUP:
            return
    length = tl.load(lengths + sequence)
    table = pages + tl.load(page_starts + sequence)

    # The tile's tokens are at positions `earliest` to `latest`, and see `count` keys from `oldest`.
    earliest = length - tokens + first_row // GROUP
    latest = tl.minimum(length - tokens + (first_row + ROWS - 1) // GROUP, length - 1)
    reach = latest
    if lookahead is not None:
        reach += tl.load(lookahead + first_token + (latest - length + tokens))
    oldest = tl.maximum(earliest - window + 1, keys_done)
    count = tl.maximum(reach + 1 - oldest, 0)

    # The first piece is the segments from `opening` to `leading`.
    opening, last = segment_of(oldest), segment_of(tl.maximum(reach, oldest))
    share = tl.maximum(tl.cdiv(count, splits), shortest_run * KEYS)
    leading = tl.minimum(tl.maximum(segment_of(oldest + share - 1), last + 1 - part_slots), last)
    leading = tl.where(keys_done > 0, opening, leading)
    parts_done, pieces = tl.where(keys_done > 0, opening, 0), last + 1 - leading
    if split >= pieces:
        return

    # Rows count from the tile's first token, so that only scalars need 64 bits of register.
    tile_token = (first_token + first_row // GROUP).to(tl.int64)
    row = first_row % GROUP + tl.arange(0, ROWS)
    token, head = row // GROUP, row % GROUP
    position = earliest + token
    valid = position < length
    width = window
    if lookahead is not None:  # A row's window then ends at the last key that it sees.
        ahead = tl.load(lookahead + tile_token + token, valid, 0)
        position, width = position + ahead, window + ahead[:, None]
    queries += tile_token * query_stride + kv_head * (GROUP * HEAD_SIZE)
    if rotated is not None:
        rotated += tile_token * rotated_stride + (token * rotated_stride + head * HEADS.rotated)
    q = load_queries(queries + (token * query_stride + head * HEAD_SIZE), rotated, valid, HEADS)
    kv += kv_head * (2 * HEADS.page_size * HEADS.width)
    out_row = token * (KV_HEADS * GROUP) + head
    out_base = (tile_token * KV_HEADS + kv_head) * GROUP
    part_row = (out_base - first * (KV_HEADS * GROUP)).to(tl.int32) + out_row
    if part_slots > 1 and split == 0:
        tl.store(part_counts + part_row, parts_done + pieces, valid)

    stride = tl.maximum(splits - 1, 1)
    turns = tl.where(split > 0, tl.cdiv(pieces - split, stride), 1) if DECODING else 1
    for turn in tl.range(turns, disable_licm=True):  # Hoisted addresses would hold registers.
        piece = split + turn * stride
        segment = tl.where(piece > 0, leading + piece, opening)
        start = tl.maximum(segment_start(segment), oldest) // KEYS
        end = tl.cdiv(tl.minimum(segment_start(leading + piece + 1), oldest + count), KEYS)
        bound = segment_start(segment + 1)
        state = empty_state(ROWS, HEADS.planes, HEADS.plane_dims)
        running = begin_segment(ROWS, KEYS, HEADS)
        # One loop over all the segments, so that its pipeline never drains.
        for block in range(start, end):
            base = block * KEYS
            if base == bound:
                state = fold(state, end_segment(running, HEADS))
                running = next_segment(running)
                bound = segment_start(segment_of(base) + 1)
            key = base + tl.arange(0, KEYS)
            mask = within(key - oldest, count)
            is_edge = None
            if SKIPS_MASKS:
                is_edge = (base + KEYS > earliest + 1) | (base <= latest - window)
            running = add_block(
                running, q, kv, table, page_stride, key, mask, position, width, is_edge, HEADS
            )
        state = fold(state, end_segment(running, HEADS))

        if parts_done + pieces == 1:
            if log_sum_exp is not None:
                tl.store(log_sum_exp + out_base + out_row, natural_log(state[1], state[2]), valid)
            if sinks is not None:
                total = state[1] + sink_weight(sinks, kv_head * GROUP + head, state[2])
                state = state[0], total, state[2]
            dim = tl.arange(0, HEADS.planes * HEADS.plane_dims)[None, :]
            places = out + out_base * HEAD_SIZE + (out_row[:, None] * HEAD_SIZE + dim)
            tl.store(places, normalized(state), valid[:, None] & (dim < HEAD_SIZE))
        else:
            part = part_row * part_slots + parts_done + piece
            store_part(parts, statistics, part, state, valid, HEAD_SIZE)
