"""The online softmax that every CPU attention kernel shares.

Positions are taken left to right in blocks of BLOCK, aligned to the start of the sequence, into a
running maximum, total and weighted sum for each row. A masked position adds an exact zero, so a
row's bits do not depend on the other rows.
"""

import math
from collections import namedtuple
from typing import Any

from numba import types

from engine_kernels.cpu.code_simd import load_bytes
from engine_kernels.cpu.compiler import Pointer, by_element, inline
from engine_kernels.cpu.features import AVX512
from engine_kernels.cpu.rowwise import LOG2_E
from engine_kernels.cpu.simd import (
    LANES,
    add_outer_of,
    as_integers,
    exp2,
    fma,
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
    width_of,
    zero_tile,
)

BLOCK = 4 * LANES
TALL, SHORT = 6, 3
WIDE = BLOCK if AVX512 else LANES
"""The heights and the width of register tiles."""

_SCORES_BUFFER = TALL * BLOCK
_INITIAL_MAX = -1e30  # finite, so that a row whose first block is all masked gives no NaN

Block = namedtuple("Block", "keys values count key_stride value_stride")
"""Up to BLOCK positions, as pointers to the keys and values of each strip of 16.

A strip's keys are [key_size, 16] and its values are [16, value_size].
"""

Int8Block = namedtuple("Int8Block", "keys values count key_stride value_stride scales")
"""A block of uint8 codes. `scales` is [4, BLOCK]: scales and offsets of keys, then of values."""

Prefetch = namedtuple("Prefetch", "keys values step")
"""Memory to prefetch: each strip's keys and values take `step` elements for each channel."""

Rows = namedtuple("Rows", "queries sums totals maxima ends key_size value_size")
"""Queries, their running softmax state, and the int32 position that each attends up to."""


@inline
def rows_in(buffer: Pointer, most: int, key_size: int, value_size: int) -> Rows:
    """`buffer` holds most * (key_size + value_size + LANES + 2) floats."""
    sums = buffer + most * key_size
    totals = sums + most * value_size
    maxima = totals + most * LANES
    return Rows(buffer, sums, totals, maxima, as_integers(maxima + most), key_size, value_size)


@inline
def padded(count: int) -> int:
    """Rows come in whole tiles, which callers fill by repeating the last."""
    return (count + SHORT - 1) // SHORT * SHORT


@inline
def begin(rows: Rows, row: int, end: int) -> None:
    for i in range(0, rows.value_size, LANES):
        store(rows.sums + row * rows.value_size + i, splat(0.0))
    store(rows.totals + row * LANES, splat(0.0))
    rows.maxima[row], rows.ends[row] = _INITIAL_MAX, end


@inline
def _query(rows: Rows, row: int) -> Pointer:
    """A tile's queries are kept as [key_size, TALL]."""
    return rows.queries + (row // TALL * TALL * rows.key_size + row % TALL)


@inline
def set_query(rows: Rows, row: int, first: int, query: Pointer, size: int, factor: float) -> None:
    """Fill `size` columns from `first` on."""
    column = _query(rows, row) + first * TALL
    for i in range(size):
        column[i * TALL] = query[i] * factor


@inline
def copy_row(rows: Rows, row: int, source: Rows, source_row: int) -> None:
    """Copy a row's query and running state, to continue from there."""
    size = rows.value_size
    query, copied = _query(rows, row), _query(source, source_row)
    for i in range(0, rows.key_size * TALL, TALL):
        query[i] = copied[i]
    for i in range(0, size, LANES):
        store(rows.sums + row * size + i, load(source.sums + source_row * size + i))
    store(rows.totals + row * LANES, load(source.totals + source_row * LANES))
    rows.maxima[row], rows.ends[row] = source.maxima[source_row], source.ends[source_row]


@inline
def add_sink(rows: Rows, row: int, sink: float) -> None:
    """Add a score that has no value to a row's total, after its last block."""
    exponent = min(sink * LOG2_E - rows.maxima[row], 100.0)
    rows.totals[row * LANES] += largest(exp2(splat(exponent)))


@inline
def finish(rows: Rows, row: int, out: Pointer) -> None:
    share = 1 / total(load(rows.totals + row * LANES)) if rows.ends[row] > 0 else 0.0
    for i in range(0, rows.value_size, LANES):
        store(out + i, load(rows.sums + row * rows.value_size + i) * share)


@inline
def log_sum_exp(rows: Rows, row: int) -> Any:
    if rows.ends[row] <= 0:
        return _INITIAL_MAX
    return rows.maxima[row] / LOG2_E + math.log(total(load(rows.totals + row * LANES)))


@inline
def strip_at(kv: Pointer, pages: Pointer, stride: int, page_size: int, position: int) -> Any:
    """A position's page, and its place there."""
    index, offset = divmod(position, page_size)
    return kv + pages[index] * stride, offset


@inline
def attend_block(
    block: Block, rows: Rows, count: int, ahead: Prefetch, start: int, window: int, softcap: float
) -> None:
    """Add the block at position `start` to the first `count` rows, and prefetch `ahead`."""
    scores, rescale = scratch(_SCORES_BUFFER), scratch(LANES)
    for top in range(0, count, TALL):
        tall = count - top > SHORT
        queries, sums = rows.queries + top * rows.key_size, rows.sums + top * rows.value_size
        if tall:
            _score(zero_tile(TALL, WIDE), block, ahead, queries, rows.key_size, scores)
        else:
            _score(zero_tile(SHORT, WIDE), block, ahead, queries, rows.key_size, scores)
        height = TALL if tall else SHORT
        for i in range(height):
            if softcap:
                _cap(scores + i * BLOCK, softcap)
            stop = rows.ends[top + i] - start
            _mask(scores + i * BLOCK, stop - window if window else 0, stop)
        _update_maxima(scores, height, rows.maxima + top, rescale)
        for i in range(height):
            totals = rows.totals + (top + i) * LANES
            _to_probs(scores + i * BLOCK, block.count, rows.maxima[top + i], rescale[i], totals)
        pv, size = (block, ahead, scores, rescale, sums, rows.value_size), rows.value_size
        whole = size - size % WIDE if WIDE > LANES else size
        if tall:
            _add_pv(zero_tile(TALL, WIDE), 0, whole, *pv)
            _add_pv(zero_tile(TALL, LANES), whole, size, *pv)
        else:
            _add_pv(zero_tile(SHORT, WIDE), 0, whole, *pv)
            _add_pv(zero_tile(SHORT, LANES), whole, size, *pv)
        ahead = Prefetch(ahead.keys, ahead.values, 0)  # once is enough


def _plain_keys(at: Pointer, block: Block, strip: int) -> Any:
    return load(at)


def _int8_keys(at: Pointer, block: Int8Block, strip: int) -> Any:
    scales = block.scales + strip * LANES
    return fma(load_bytes(at), load(scales), load(scales + BLOCK))


def _plain_values(at: Pointer, block: Block, position: int) -> Any:
    return load(at)


def _int8_values(at: Pointer, block: Int8Block, position: int) -> Any:
    scales = block.scales + (2 * BLOCK + position)
    return fma(load_bytes(at), scales[0], scales[BLOCK])


_load_keys = by_element(types.uint8, _int8_keys, _plain_keys)
_load_values = by_element(types.uint8, _int8_values, _plain_values)


@inline
def _keys(block: Block, strip: int, channel: int) -> Any:
    """One channel of the strips from `strip` on. What a tile is too narrow for is not read."""
    at, a, b, c = channel * block.key_stride, strip + 1 & 3, strip + 2 & 3, strip + 3 & 3
    return (
        _load_keys(block.keys[strip] + at, block, strip),
        _load_keys(block.keys[a] + at, block, a),
        _load_keys(block.keys[b] + at, block, b),
        _load_keys(block.keys[c] + at, block, c),
    )


@inline
def _values(block: Block, at: Pointer, position: int) -> Any:
    """A position's channels from `at` on. What a tile is too narrow for is not read."""
    return (
        _load_values(at, block, position),
        _load_values(at + LANES, block, position),
        _load_values(at + 2 * LANES, block, position),
        _load_values(at + 3 * LANES, block, position),
    )


@inline
def _score(
    zeros: Any, block: Block, following: Prefetch, queries: Pointer, size: int, scores: Pointer
) -> None:
    for first in range(0, BLOCK, WIDE):
        if first >= block.count:
            return
        strip, sums = first // LANES, zeros
        for i in range(0, size, 2):
            for each in range(strip, strip + WIDE // LANES):
                prefetch(following.keys[each] + i * following.step)
            sums = add_outer_of(sums, queries + i * TALL, 1, _keys(block, strip, i))
            sums = add_outer_of(sums, queries + (i + 1) * TALL, 1, _keys(block, strip, i + 1))
        store_tile(scores + first, BLOCK, sums)


@inline
def _cap(scores: Pointer, softcap: float) -> None:
    """As `soft_capped`, for scores in units of log 2."""
    for lane in range(0, BLOCK, LANES):
        decay = exp2(maximum(load(scores + lane) * (2 / softcap), -126.0) * -1.0)
        store(scores + lane, (2.0 / (decay + 1.0) - 1.0) * (softcap * LOG2_E))


@inline
def _mask(scores: Pointer, first: int, stop: int) -> None:
    if first > 0 or stop < BLOCK:
        for lane in range(0, BLOCK, LANES):
            store(scores + lane, mask_outside(load(scores + lane), first - lane, stop - lane))


@inline
def _update_maxima(scores: Pointer, height: int, maxima: Pointer, rescale: Pointer) -> None:
    """Also write the factor that rescales each row's earlier sums, which is mostly 1."""
    store(rescale, splat(0.0))
    for row in range(height):
        highest = splat(maxima[row])
        for lane in range(0, BLOCK, LANES):
            highest = maximum(load(scores + row * BLOCK + lane), highest)
        peak = largest(highest)
        rescale[row], maxima[row] = maxima[row] - peak, peak
    store(rescale, exp2(load(rescale)))


@inline
def _to_probs(scores: Pointer, count: int, peak: float, rescale: float, totals: Pointer) -> None:
    """Turn one row's scores into unnormalized probabilities, and add them to its totals."""
    sums = load(totals) * rescale
    for lane in range(0, count, LANES):  # Unrolled, this would run out of registers.
        weights = exp2(load(scores + lane) - peak)
        store(scores + lane, weights)
        sums = sums + weights
    store(totals, sums)


@inline
def _add_pv(
    like: Any,
    first: int,
    stop: int,
    block: Block,
    following: Prefetch,
    weights: Pointer,
    rescale: Pointer,
    out: Pointer,
    size: int,
) -> None:
    """Add the weighted values to the columns from `first` up to `stop`, in tiles like `like`."""
    stride, vectors = block.value_stride, width_of(like) // LANES
    for column in range(first, stop, width_of(like)):
        sums = load_scaled_tile(like, out + column, size, rescale)
        for strip in range(block.count // LANES):
            at, ahead = block.values[strip] + column, following.values[strip]
            for i in range(0, LANES, 2):
                for line in range(vectors):
                    prefetch(ahead + (column + i * vectors + 2 * line) * following.step)
                j, second = strip * LANES + i, at + stride
                sums = add_outer_of(sums, weights + j, BLOCK, _values(block, at, j))
                sums = add_outer_of(sums, weights + j + 1, BLOCK, _values(block, second, j + 1))
                at = second + stride
        for j in range(block.count // LANES * LANES, block.count):
            at = block.values[j // LANES] + (j % LANES * stride + column)
            sums = add_outer_of(sums, weights + j, BLOCK, _values(block, at, j))
        store_tile(out + column, size, sums)
