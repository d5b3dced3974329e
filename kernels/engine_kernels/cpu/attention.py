"""Paged attention that reads pages in place.

An item is a few tokens of one sequence under one KV head, with a row for each token and query
head. Positions are folded in blocks of BLOCK, aligned to the start of the sequence and taken left
to right, into a running maximum, total and weighted sum for each row. A masked position adds an
exact zero, so a row's bits do not depend on which rows share its item.
"""

from collections import namedtuple
from typing import Any

import numpy as np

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

Block = namedtuple("Block", "keys values count page_size head_size")
"""Up to BLOCK positions under one KV head, as pointers to the keys and values of each 16."""


@inline
def _strip(kv: Pointer, pages: Pointer, stride: int, page_size: int, position: int) -> Any:
    index, offset = divmod(position, page_size)
    return kv + pages[index] * stride, offset


@inline
def _block_at(
    kv: Pointer, pages: Pointer, stride: int, page_size: int, head_size: int, start: int, end: int
) -> Block:
    last = (end - 1) // LANES * LANES
    a, i = _strip(kv, pages, stride, page_size, min(start, last))
    b, j = _strip(kv, pages, stride, page_size, min(start + LANES, last))
    c, k = _strip(kv, pages, stride, page_size, min(start + 2 * LANES, last))
    d, m = _strip(kv, pages, stride, page_size, min(start + 3 * LANES, last))
    values = (
        a + (page_size + i) * head_size,
        b + (page_size + j) * head_size,
        c + (page_size + k) * head_size,
        d + (page_size + m) * head_size,
    )
    return Block(
        (a + i, b + j, c + k, d + m), values, min(BLOCK, end - start), page_size, head_size
    )


@inline
def _score(zeros: Any, block: Block, following: Block, queries: Pointer, scores: Pointer) -> None:
    """`queries` are [head_size, _TALL]."""
    for strip in range((block.count + LANES - 1) // LANES):
        keys, ahead, sums = block.keys[strip], following.keys[strip], zeros
        for i in range(0, block.head_size, 4):
            prefetch(ahead + i * block.page_size)
            prefetch(ahead + (i + 2) * block.page_size)
            for j in range(4):
                sums = add_outer(
                    sums, queries + (i + j) * _TALL, 1, keys + (i + j) * block.page_size
                )
        store_tile(scores + strip * LANES, BLOCK, sums)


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
    like: Any, block: Block, following: Block, weights: Pointer, shrink: Pointer, out: Pointer
) -> None:
    size = block.head_size
    for column in range(0, size, LANES):
        sums = load_scaled_tile(like, out + column, size, shrink)
        for strip in range(block.count // LANES):
            values, ahead = block.values[strip] + column, following.values[strip] + column * LANES
            for i in range(0, LANES, 2):
                prefetch(ahead + i * LANES)
                sums = add_outer(sums, weights + (strip * LANES + i), BLOCK, values + i * size)
                sums = add_outer(
                    sums, weights + (strip * LANES + i + 1), BLOCK, values + (i + 1) * size
                )
        for i in range(block.count // LANES * LANES, block.count):
            values = block.values[i // LANES] + (i % LANES * size + column)
            sums = add_outer(sums, weights + i, BLOCK, values)
        store_tile(out + column, size, sums)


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
    kv, pages = kv + kv_head * 2 * page_size * head_size, pages + page_starts[sequence]

    # Rows are padded to whole register tiles by repeating the last.
    rows = tokens * group
    padded = (rows + _SHORT - 1) // _SHORT * _SHORT
    scaled, sums, scores = scratch(_ROOM), scratch(_ROOM), scratch(_SCORES_ROOM)
    peaks, shrink, totals = scratch(MAX_ROWS), scratch(_TALL), scratch(_TOTALS_ROOM)
    token_of, factor = scratch(MAX_ROWS), np.float32(scale * LOG2_E)
    for row in range(padded):
        token, member = divmod(min(row, rows - 1), group)
        query = queries + (first_token + token) * query_stride
        query = query + (kv_head * group + member) * head_size
        column = scaled + (row // _TALL * _TALL * head_size + row % _TALL)
        for i in range(head_size):
            column[i * _TALL] = query[i] * factor
            sums[row * head_size + i] = 0.0
        token_of[row] = token
        peaks[row] = _NOTHING_YET
        store(totals + row * LANES, splat(0.0))

    reach = window if window else end
    for start in range(max(0, first_position + 1 - reach) // BLOCK * BLOCK, end, BLOCK):
        block = _block_at(kv, pages, page_stride, page_size, head_size, start, end)
        ahead = _block_at(kv, pages, page_stride, page_size, head_size, start + BLOCK, end)
        for top in range(0, padded, _TALL):
            tall = padded - top >= _TALL
            some, summed = scaled + top * head_size, sums + top * head_size
            if tall:
                _score(zero_tile(_TALL, LANES), block, ahead, some, scores)
            else:
                _score(zero_tile(_SHORT, LANES), block, ahead, some, scores)
            for i in range(_TALL if tall else _SHORT):
                row = top + i
                seen = first_position + int(token_of[row]) + 1 - start
                if softcap:
                    _cap(scores + i * BLOCK, softcap)
                shrink[i] = _fold(
                    scores + i * BLOCK, seen - reach, seen, peaks + row, totals + row * LANES
                )
            if tall:
                _weigh(zero_tile(_TALL, LANES), block, ahead, scores, shrink, summed)
            else:
                _weigh(zero_tile(_SHORT, LANES), block, ahead, scores, shrink, summed)
            ahead = block  # it has been prefetched once

    for row in range(rows):
        token, member = divmod(row, group)
        target = out + (((first_token + token) * kv_heads + kv_head) * group + member) * head_size
        share = 1 / total(load(totals + row * LANES)) if end else 0.0
        for i in range(0, head_size, LANES):
            store(target + i, load(sums + row * head_size + i) * share)
