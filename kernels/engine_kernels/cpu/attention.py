"""Paged attention that reads pages in place.

An item is a few tokens of one sequence under one KV head, with a row for each token and query
head. Positions are folded in blocks of BLOCK, aligned to the start of the sequence and taken left
to right, into a running maximum, total and weighted sum for each row. A masked position adds an
exact zero, so a row's bits do not depend on which rows share its item.
"""

from collections import namedtuple
from typing import Any

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.rowwise import LOG2_E
from engine_kernels.cpu.vectors import (
    LANES,
    add_outer,
    exp2,
    largest,
    load,
    load_scaled_tile,
    mask_outside,
    maximum,
    prefetch,
    scratch,
    splat,
    store,
    store_tile,
    total,
    zero_tile,
)

MAX_ROWS = 96
MAX_HEAD_SIZE = 256
BLOCK = 4 * LANES

_TALL, _SHORT = 6, 3
_ROOM, _SCORES_ROOM, _TOTALS_ROOM = MAX_ROWS * MAX_HEAD_SIZE, _TALL * BLOCK, MAX_ROWS * LANES
_NOTHING_YET = -1e30  # finite, so that a row whose first block is all masked gives no NaN

Head = namedtuple("Head", "kv pages page_stride page_size size")
"""One sequence's keys and values under one KV head."""


@inline
def _page_at(head: Head, position: int) -> tuple[Pointer, int]:
    index, offset = divmod(position, head.page_size)
    return head.kv + head.pages[index] * head.page_stride, offset


@inline
def _score(
    zeros: Any, head: Head, start: int, stop: int, end: int, queries: Pointer, scores: Pointer
) -> None:
    for position in range(start, stop, LANES):
        page, offset = _page_at(head, position)
        ahead = _page_at(head, min(position + LANES, end - 1))[0]
        values = page + (head.page_size + offset) * head.size
        sums = zeros
        for i in range(0, head.size, 2):
            prefetch(values + i * LANES)
            prefetch(ahead + i * head.page_size)
            keys = page + i * head.page_size + offset
            sums = add_outer(sums, queries + i, head.size, keys)
            sums = add_outer(sums, queries + i + 1, head.size, keys + head.page_size)
        store_tile(scores + (position - start), BLOCK, sums)


@inline
def _cap(scores: Pointer, softcap: float) -> None:
    """Scores are in units of log 2, and tanh(x) is 2 / (1 + e**-2x) - 1."""
    for lane in range(0, BLOCK, LANES):
        decay = exp2(maximum(load(scores + lane) * (2 / softcap), -126.0) * -1.0)
        store(scores + lane, (2.0 / (decay + 1.0) - 1.0) * (softcap * LOG2_E))


@inline
def _fold(scores: Pointer, first: int, stop: int, peak: Pointer, totals: Pointer) -> float:
    """Turn one row's scores into weights, and return the factor that earlier weights shrink by."""
    if first > 0 or stop < BLOCK:
        for lane in range(0, BLOCK, LANES):
            store(scores + lane, mask_outside(load(scores + lane), first - lane, stop - lane))
    highest = splat(peak[0])
    for lane in range(0, BLOCK, LANES):
        highest = maximum(load(scores + lane), highest)
    top = largest(highest)
    shrink, sums = 1.0, load(totals)
    if top > peak[0]:
        shrink = largest(exp2(peak[0] - top))
        sums = sums * shrink
        peak[0] = top
    for lane in range(0, BLOCK, LANES):
        weights = exp2(load(scores + lane) - top)
        store(scores + lane, weights)
        sums = sums + weights
    store(totals, sums)
    return shrink


@inline
def _weigh(
    like: Any, head: Head, start: int, stop: int, weights: Pointer, shrink: Pointer, out: Pointer
) -> None:
    for column in range(0, head.size, LANES):
        sums = load_scaled_tile(like, out + column, head.size, shrink)
        for position in range(start, stop, LANES):
            page, offset = _page_at(head, position)
            values = page + (head.page_size + offset) * head.size + column
            for i in range(min(LANES, stop - position)):
                sums = add_outer(
                    sums, weights + (position - start + i), BLOCK, values + i * head.size
                )
        store_tile(out + column, head.size, sums)


def attention(
    item: int,
    queries: Pointer,
    query_stride: int,
    kv: Pointer,
    page_stride: int,
    query_starts: Pointer,
    lengths: Pointer,
    page_starts: Pointer,
    pages: Pointer,
    out: Pointer,
    decodes: int,
    tiles: int,
    kv_heads: int,
    group: int,
    page_size: int,
    head_size: int,
    window: int,
    scale: float,
    softcap: float,
) -> None:
    sequence, kv_head = divmod(item, kv_heads)
    tile = 0
    if sequence >= decodes:
        sequence, from_end = divmod(sequence - decodes, tiles)
        # Later tokens cost more. Taking them first lets the threads finish together.
        sequence, tile = sequence + decodes, tiles - 1 - from_end
    first_token = query_starts[sequence] + tile * (MAX_ROWS // group)
    tokens = min(MAX_ROWS // group, query_starts[sequence + 1] - first_token)
    if tokens <= 0:
        return
    first_position = lengths[sequence] - (query_starts[sequence + 1] - first_token)
    end = first_position + tokens
    head = Head(
        kv + kv_head * 2 * page_size * head_size,
        pages + page_starts[sequence],
        page_stride,
        page_size,
        head_size,
    )

    # Rows are padded to whole register tiles by repeating the last.
    rows = tokens * group
    padded = (rows + _SHORT - 1) // _SHORT * _SHORT
    scaled, sums, scores = scratch(_ROOM), scratch(_ROOM), scratch(_SCORES_ROOM)
    peaks, shrink, totals = scratch(MAX_ROWS), scratch(_TALL), scratch(_TOTALS_ROOM)
    for row in range(padded):
        token, member = divmod(min(row, rows - 1), group)
        query = queries + (first_token + token) * query_stride
        for i in range(0, head_size, LANES):
            value = load(query + (kv_head * group + member) * head_size + i)
            store(scaled + row * head_size + i, value * (scale * LOG2_E))
            store(sums + row * head_size + i, splat(0.0))
        peaks[row] = _NOTHING_YET
        store(totals + row * LANES, splat(0.0))

    reach = window if window else end
    for start in range(max(0, first_position + 1 - reach) // BLOCK * BLOCK, end, BLOCK):
        stop = min(start + BLOCK, end)
        for top in range(0, padded, _TALL):
            tall = padded - top >= _TALL
            some, summed = scaled + top * head_size, sums + top * head_size
            if tall:
                _score(zero_tile(_TALL, LANES), head, start, stop, end, some, scores)
            else:
                _score(zero_tile(_SHORT, LANES), head, start, stop, end, some, scores)
            for i in range(_TALL if tall else _SHORT):
                row = top + i
                seen = first_position + min(row, rows - 1) // group + 1 - start
                if softcap:
                    _cap(scores + i * BLOCK, softcap)
                shrink[i] = _fold(
                    scores + i * BLOCK, seen - reach, seen, peaks + row, totals + row * LANES
                )
            if tall:
                _weigh(zero_tile(_TALL, LANES), head, start, stop, scores, shrink, summed)
            else:
                _weigh(zero_tile(_SHORT, LANES), head, start, stop, scores, shrink, summed)

    for row in range(rows):
        token, member = divmod(row, group)
        target = out + (((first_token + token) * kv_heads + kv_head) * group + member) * head_size
        share = 1 / total(load(totals + row * LANES)) if end else 0.0
        for i in range(0, head_size, LANES):
            store(target + i, load(sums + row * head_size + i) * share)
