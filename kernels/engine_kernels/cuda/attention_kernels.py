"""Paged causal attention by online softmax, with scores in base 2.

A row is one query head of one token. The rows that share a KV head are laid end to end, token by
token, and cut into tiles. So keys are read once for the whole group, whatever its size.

Several programs may share a tile's keys. How many is decided here, from the sequence's length,
because a captured grid cannot change. Each then leaves a part, and `merge` combines the parts.
"""

import triton
import triton.language as tl

from engine_kernels.cuda.online_softmax import (
    attend_block,
    init_state,
    load_queries,
    load_rows,
    within,
)
from engine_kernels.cuda.segments import natural_log, sink_weight
from engine_kernels.cuda.tiling import MAX_SHARED_RUNS, MAX_SPLITS, power_of_two

_MAX_PARTS = tl.constexpr(power_of_two(MAX_SPLITS + MAX_SHARED_RUNS))


@triton.jit(
    do_not_specialize=[
        *("lookahead", "query_starts", "lengths", "page_starts", "pages"),
        *("first", "sequences", "window", "shortest_run", "part_slots", "cascaded"),
    ]
)
def attend(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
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
    sinks: tl.tensor | None = None,
    log_sum_exp: tl.tensor | None = None,
) -> None:
    """Attend one tile to one run of its keys. `first` sequences, of a token each, are skipped.

    A row has `part_slots` for its parts. If `cascaded`, `cascade_attend` has gone before, and
    `prefixes` says what it did.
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
        parts_done = tl.load(prefixes + 2 * sequence + 1, cascaded > 0, 0)
    else:
        keys_done, parts_done = 0, 0
        # A prompt's last tiles see the most keys, so they go first.
        tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
        sequence, first_row = locate_tile(tile, query_starts, first, sequences, GROUP, ROWS)
        first_token = tl.load(query_starts + sequence)
        tokens = tl.load(query_starts + sequence + 1) - first_token
        if first_row >= tokens * GROUP:
            return
    length = tl.load(lengths + sequence)
    table = pages + tl.load(page_starts + sequence)

    # The tile's tokens are at positions `earliest` to `latest`, and see keys from `oldest` on.
    # From here on, ranges count blocks of keys.
    earliest = length - tokens + first_row // GROUP
    latest = tl.minimum(length - tokens + (first_row + ROWS - 1) // GROUP, length - 1)
    reach = latest
    if lookahead is not None:
        reach += tl.load(lookahead + first_token + (latest - length + tokens))
    oldest = tl.maximum(earliest - window + 1, keys_done)
    blocks = (reach + KEYS) // KEYS - oldest // KEYS
    run = tl.maximum((blocks + splits - 1) // splits, shortest_run)
    if split > 0 and split * run >= blocks:
        return
    start = oldest // KEYS + split * run
    end = oldest // KEYS + tl.minimum((split + 1) * run, blocks)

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
    q = load_queries(queries + (token * query_stride + head * HEAD_SIZE), valid, HEADS)
    if rotated is not None:
        rotated += tile_token * rotated_stride + (token * rotated_stride + head * HEADS.rotated)
        rotated = load_rows(rotated, valid, HEADS.rotated, HEADS.rotated_dims)
    kv += kv_head * (2 * HEADS.page_size * HEADS.width)
    acc, total, row_max = init_state(ROWS, HEADS.dims)

    # Blocks that every row sees whole need no mask. A decode waits on memory, not on masks, and
    # would only lose by starting a second pipeline. Latents leave no registers for one.
    clear_start, clear = start, 0
    if not DECODING and rotated is None:
        clear_start = tl.maximum((latest - window + KEYS) // KEYS, start)
        clear = tl.maximum(tl.minimum((earliest + 1) // KEYS, end) - clear_start, 0)
        for block in range(clear_start, clear_start + clear):
            key = block * KEYS + tl.arange(0, KEYS)
            acc, total, row_max = attend_block(
                acc, total, row_max, q, rotated, kv, table, page_stride, key, None, None, HEADS
            )

    # The blocks on either side of those: the window's edge and the diagonal.
    for edge in range(start, end - clear):
        key = tl.where(edge < clear_start, edge, edge + clear) * KEYS + tl.arange(0, KEYS)
        mask = within(key - oldest, reach + 1 - oldest)
        visible = within(position[:, None] - key[None, :], width)
        acc, total, row_max = attend_block(
            acc, total, row_max, q, rotated, kv, table, page_stride, key, mask, visible, HEADS
        )

    acc *= tl.where(total > 0, 1 / total, 0.0)[:, None]
    dim = tl.arange(0, HEADS.dims)[None, :]
    inside = valid[:, None] & (dim < HEAD_SIZE)
    out_row = token * (KV_HEADS * GROUP) + head
    out_base = (tile_token * KV_HEADS + kv_head) * GROUP
    shared_base = out_base - first * (KV_HEADS * GROUP)
    runs = parts_done + tl.maximum((blocks + run - 1) // run, 1)
    if part_slots > 1 and split == 0:
        tl.store(part_counts + shared_base + out_row, runs, valid)
    if runs == 1:
        if log_sum_exp is not None:
            tl.store(log_sum_exp + out_base + out_row, natural_log(total, row_max), valid)
        if sinks is not None:
            acc *= (total / (total + sink_weight(sinks, kv_head * GROUP + head, row_max)))[:, None]
        tl.store(out + out_base * HEAD_SIZE + (out_row[:, None] * HEAD_SIZE + dim), acc, inside)
    else:
        part = (shared_base.to(tl.int32) + out_row) * part_slots + parts_done + split
        tl.store(parts + (part[:, None] * HEAD_SIZE + dim), acc, inside)
        tl.store(log_totals + part, row_max + tl.log2(total), valid)


@triton.jit
def locate_tile(
    tile: tl.tensor,
    query_starts: tl.tensor,
    first: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that a prefill tile belongs to, and its first row there.

    Each sequence's tiles start after as many as all earlier rows would fill, plus a spare for
    each earlier sequence. That needs no running sum, and wastes at most one tile a sequence.
    """
    sequence, first_tile = first - 1, 0
    for base in range(first, sequences, 256):
        index = base + tl.arange(0, 256)
        earlier_tokens = tl.load(query_starts + index, index < sequences) - first
        starts = earlier_tokens * GROUP // ROWS + index - first
        begun = (index < sequences) & (starts <= tile)
        sequence += tl.sum(begun.to(tl.int32))
        first_tile = tl.maximum(first_tile, tl.max(tl.where(begun, starts, 0)))
    return sequence, (tile - first_tile) * ROWS


@triton.jit(do_not_specialize=["first_row", "splits"])
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    part_counts: tl.tensor,
    first_row: tl.tensor,
    splits: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    sinks: tl.tensor | None = None,
    QUERY_HEADS: tl.constexpr = 1,
    log_sum_exp: tl.tensor | None = None,
) -> None:
    """Average one row's parts, each by the total weight of its run."""
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(part_counts + row)
    if count == 1:
        return
    log_totals += row * splits
    parts += row * splits * HEAD_SIZE
    every = tl.arange(0, _MAX_PARTS)
    logs = tl.load(log_totals + every, every < count, -float("inf"))
    row_max = tl.max(logs)
    total = tl.sum(tl.exp2(logs - row_max))
    if log_sum_exp is not None:
        tl.store(log_sum_exp + first_row + row, natural_log(total, row_max))
    if sinks is not None:
        total += sink_weight(sinks, row % QUERY_HEADS, row_max)

    dim = tl.arange(0, DIMS)
    acc = tl.zeros((16, DIMS), tl.float32)
    for base in range(0, count, 16):
        split = base + tl.arange(0, 16)[:, None]
        weight = tl.exp2(tl.load(log_totals + split, split < count, -float("inf")) - row_max)
        inside = (split < count) & (dim[None, :] < HEAD_SIZE)
        acc += weight * tl.load(parts + split * HEAD_SIZE + dim[None, :], inside, 0.0)
    tl.store(out + (first_row + row) * HEAD_SIZE + dim, tl.sum(acc, 0) / total, dim < HEAD_SIZE)
