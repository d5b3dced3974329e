"""Paged attention.

An item is a few tokens under one KV head, with a row for each token and query head. The tokens are
of one sequence, or are decodes with a prefix in common. Those go through the prefix together, and
then each through its own rest, which is the order of summation that it would have alone.
"""

from collections import namedtuple
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.folding import (
    BLOCK,
    Ahead,
    Block,
    Rows,
    begin,
    finish,
    fold,
    padded,
    resume,
    rows_in,
    set_query,
    strip_at,
)
from engine_kernels.cpu.kv_codes import decode_keys, decode_values
from engine_kernels.cpu.rowwise import LOG2_E
from engine_kernels.cpu.vectors import LANES, scratch

MAX_ROWS = 96
MAX_HEAD_SIZE = 256

_ROWS_ROOM = MAX_ROWS * (2 * MAX_HEAD_SIZE + LANES + 2)
_BLOCK_ROOM = 2 * BLOCK * MAX_HEAD_SIZE

Head = namedtuple("Head", "kv page_stride page_size size width kind")
"""One KV head of a layer. A key or a value takes `width` elements of a page."""


@inline
def _strips(head: Head, pages: Pointer, start: int, end: int) -> Any:
    """The page and slot of each strip of a block. Those past the end repeat the last."""
    last = (end - 1) // LANES * LANES
    kv, stride, page_size = head.kv, head.page_stride, head.page_size
    a, i = strip_at(kv, pages, stride, page_size, min(start, last))
    b, j = strip_at(kv, pages, stride, page_size, min(start + LANES, last))
    c, k = strip_at(kv, pages, stride, page_size, min(start + 2 * LANES, last))
    d, m = strip_at(kv, pages, stride, page_size, min(start + 3 * LANES, last))
    return (a, b, c, d), (i, j, k, m)


@inline
def _from_slots(pages: Any, slots: Any, first: int, width: int) -> Any:
    (a, b, c, d), (i, j, k, m) = pages, slots
    return (
        a + (first + i) * width,
        b + (first + j) * width,
        c + (first + k) * width,
        d + (first + m) * width,
    )


def _in_place(head: Head, pages: Any, slots: Any, count: int, room: Pointer) -> Block:
    values = _from_slots(pages, slots, head.page_size, head.size)
    return Block(_from_slots(pages, slots, 0, 1), values, count, head.page_size, head.size)


def _decoded(head: Head, pages: Any, slots: Any, count: int, room: Pointer) -> Block:
    _, _, page_size, size, width, kind = head
    rooms, places = (room, room, room, room), (0, LANES, 2 * LANES, 3 * LANES)
    keys, values = _from_slots(rooms, places, 0, size), _from_slots(rooms, places, BLOCK, size)
    for strip in range((count + LANES - 1) // LANES):
        page, slot = pages[strip], slots[strip]
        decode_keys(page, slot, page_size, size, width, kind, keys[strip])
        decode_values(page + page_size * width, slot, page_size, size, width, kind, values[strip])
    return Block(keys, values, count, LANES, size)


def _block(*operands: Any) -> Any:
    """In a kernel, whichever of those two suits the pages."""


@overload(_block, strict=False, jit_options={"forceinline": True, "_nrt": False})
def _choose_block(head: Any, pages: Any, slots: Any, count: Any, room: Any) -> Any:
    return _decoded if head[0].dtype == types.uint8 else _in_place


@inline
def _sweep(
    rows: Rows,
    count: int,
    head: Head,
    table: Pointer,
    first: int,
    end: int,
    window: int,
    softcap: float,
) -> None:
    """Fold the blocks that hold the positions from `first` up to `end`."""
    if first >= end:
        return
    room, step = scratch(_BLOCK_ROOM), LANES * head.width // head.size
    first = first // BLOCK * BLOCK
    pages, slots = _strips(head, table, first, end)
    for start in range(first, end, BLOCK):
        block = _block(head, pages, slots, min(BLOCK, end - start), room)
        pages, slots = _strips(head, table, start + BLOCK, end)
        keys = _from_slots(pages, slots, 0, head.width)
        values = _from_slots(pages, slots, head.page_size, head.width)
        fold(rows, count, block, Ahead(keys, values, step), start, window, softcap)


@inline
def _oldest(end: int, window: int) -> int:
    """The first position that a row sees."""
    return max(0, end - window) if window else 0


@inline
def _share(
    decode: int,
    decodes: int,
    common: Pointer,
    lengths: Pointer,
    page_size: int,
    window: int,
    most: int,
    parts: int,
) -> tuple[int, int]:
    """How many decodes from this one on its item takes, and the positions that they share.

    Every decode has an item, since launches know only shapes. Most of a set's take none.
    """
    first, stop = decode, decode + 1
    while first > 0 and common[first]:
        first -= 1
    while stop < decodes and common[stop]:
        stop += 1
    if stop - first == 1:
        return 1, 0
    shared = common[first + 1] * page_size // BLOCK * BLOCK
    shortest, longest, work, all_work = lengths[first], 0, 0, 0
    for index in range(first, stop):
        shortest, longest = min(shortest, lengths[index]), max(longest, lengths[index])
        work += lengths[index]
    seen_by_all, seen = shared - _oldest(longest, window), shared - _oldest(shortest, window)
    if 2 * seen_by_all <= seen:
        return 1, 0
    for index in range(decodes):
        all_work += lengths[index]
    members = stop - first
    pieces = max((members + most - 1) // most, (parts * work + all_work - 1) // all_work)
    each = (members + pieces - 1) // pieces
    return 0 if (decode - first) % each else min(each, stop - decode), shared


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
    common: Pointer,
    parts: int,
    decodes: int,
    tiles: int,
    kv_heads: int,
    group: int,
    page_size: int,
    head_size: int,
    width: int,
    kind: int,
    window: int,
    scale: float,
    softcap: float,
) -> None:
    """A set that is all of a step's decoding is cut into `parts`. With 0, `common` is not read."""
    sequence, kv_head = divmod(item, kv_heads)
    tile, most, shared = 0, MAX_ROWS // group, 0
    if sequence >= decodes:
        sequence, from_end = divmod(sequence - decodes, tiles)
        # Later tokens cost more. Taking them first lets the threads finish together.
        sequence, tile = sequence + decodes, tiles - 1 - from_end
    first_token = query_starts[sequence] + tile * most
    tokens = min(most, query_starts[sequence + 1] - first_token)
    if parts and sequence < decodes:
        tokens, shared = _share(sequence, decodes, common, lengths, page_size, window, most, parts)
    if tokens <= 0:
        return

    count, factor = tokens * group, np.float32(scale * LOG2_E)
    rows = rows_in(scratch(_ROWS_ROOM), MAX_ROWS, head_size, head_size)
    shortest = first_end = lengths[sequence] + first_token + 1 - query_starts[sequence + 1]
    for row in range(padded(count)):
        token, member = divmod(min(row, count - 1), group)
        query = queries + (first_token + token) * query_stride
        begin(rows, row, lengths[sequence + token] if shared else first_end + token)
        set_query(rows, row, 0, query + (kv_head * group + member) * head_size, head_size, factor)
        shortest = min(shortest, rows.ends[row])

    kv = kv + kv_head * 2 * page_size * width
    head = Head(kv, page_stride, page_size, head_size, width, kind)
    first, end = _oldest(shortest, window), shared if shared else rows.ends[count - 1]
    _sweep(rows, count, head, pages + page_starts[sequence], first, end, window, softcap)

    own = rows_in(scratch(_ROWS_ROOM), MAX_ROWS, head_size, head_size)
    for token in range(tokens):
        done, top = rows, token * group
        if shared:
            for member in range(padded(group)):
                resume(own, member, rows, top + min(member, group - 1))
            table = pages + page_starts[sequence + token]
            _sweep(own, group, head, table, shared, own.ends[0], window, softcap)
            done, top = own, 0
        target = out + ((first_token + token) * kv_heads + kv_head) * group * head_size
        for member in range(group):
            finish(done, top + member, target + member * head_size)
