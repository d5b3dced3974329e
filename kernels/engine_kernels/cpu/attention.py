"""Paged attention.

A work item is a few tokens under one KV head, with a row for each token and query head. The tokens
are of one sequence, or are decodes that share a prefix (cascade attention). Those read the prefix
together, then each its own suffix, so each sums in the same order as it would alone.
"""

import math
from collections import namedtuple
from typing import Any

import numpy as np

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.kv_quant import INT8, by_page_type, decode_keys, decode_values
from engine_kernels.cpu.online_softmax import (
    BLOCK,
    TALL,
    Block,
    Int8Block,
    Prefetch,
    Rows,
    add_sink,
    attend_block,
    begin,
    copy_row,
    finish,
    log_sum_exp,
    padded,
    rows_in,
    set_query,
    strip_at,
)
from engine_kernels.cpu.rowwise import LOG2_E
from engine_kernels.cpu.simd import LANES, as_halves, load, scratch, store
from engine_kernels.ops import ceil_div

MAX_ROWS = 96
MAX_HEAD_SIZE = 512

_ROWS_BUFFER = MAX_ROWS * (2 * MAX_HEAD_SIZE + LANES + 2)
_SCALES_BUFFER = 4 * BLOCK
_BLOCK_BUFFER = 2 * BLOCK * MAX_HEAD_SIZE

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


def _in_place(_: Pointer, head: Head, pages: Any, slots: Any, count: int, rest: Any) -> None:
    values = _from_slots(pages, slots, head.page_size, head.size)
    block = Block(_from_slots(pages, slots, 0, 1), values, count, head.page_size, head.size)
    attend_block(block, *rest)


def _coded(_: Pointer, head: Head, pages: Any, slots: Any, count: int, rest: Any) -> None:
    """A single tile of rows reads int8 in place. Otherwise the block is decoded once for all."""
    if head.kind == INT8 and rest[1] <= TALL:
        attend_block(_int8_block(head, pages, slots, count, scratch(_SCALES_BUFFER)), *rest)
    else:
        attend_block(_decoded(head, pages, slots, count, scratch(_BLOCK_BUFFER)), *rest)


@inline
def _int8_block(head: Head, pages: Any, slots: Any, count: int, scales: Pointer) -> Int8Block:
    page_size, size, width = head[2:5]
    for strip in range(len(pages)):
        for part in range(2):
            trailer = as_halves(pages[strip] + page_size * (part * width + size)) + slots[strip]
            target = scales + (2 * part * BLOCK + strip * LANES)
            store(target, load(trailer))
            store(target + BLOCK, load(trailer + page_size))
    halves = _from_slots(pages, (0, 0, 0, 0), page_size, width)
    keys, values = _from_slots(pages, slots, 0, 1), _from_slots(halves, slots, 0, size)
    return Int8Block(keys, values, count, page_size, size, scales)


@inline
def _decoded(head: Head, pages: Any, slots: Any, count: int, buffer: Pointer) -> Block:
    page_size, size, width, kind = head[2:]
    buffers, offsets = (buffer, buffer, buffer, buffer), (0, LANES, 2 * LANES, 3 * LANES)
    keys = _from_slots(buffers, offsets, 0, size)
    values = _from_slots(buffers, offsets, BLOCK, size)
    for strip in range((count + LANES - 1) // LANES):
        page, slot = pages[strip], slots[strip]
        decode_keys(page, slot, page_size, size, width, kind, keys[strip])
        decode_values(page + page_size * width, slot, page_size, size, width, kind, values[strip])
    return Block(keys, values, count, LANES, size)


_attend_pages = by_page_type(_in_place, _coded)


@inline
def _attend_range(
    rows: Rows,
    count: int,
    head: Head,
    table: Pointer,
    first: int,
    end: int,
    window: int,
    softcap: float,
) -> None:
    """Attend to the blocks that hold the positions from `first` up to `end`."""
    if first >= end:
        return
    first, step = first // BLOCK * BLOCK, LANES * head.width // head.size
    following = _strips(head, table, first, end)
    for start in range(first, end, BLOCK):
        (pages, slots), following = following, _strips(head, table, start + BLOCK, end)
        keys = _from_slots(following[0], following[1], 0, head.width)
        values = _from_slots(following[0], following[1], head.page_size, head.width)
        rest = rows, count, Prefetch(keys, values, step), start, window, softcap
        _attend_pages(head.kv, head, pages, slots, min(BLOCK, end - start), rest)


_ceil_div = inline(ceil_div)


@inline
def _oldest(end: int, window: int) -> int:
    """The first position that a row sees."""
    return max(0, end - window) if window else 0


@inline
def _cascade_group(decode: int, decodes: int, common: Pointer) -> tuple[int, int]:
    first, stop = decode, decode + 1
    while first > 0 and common[first]:
        first -= 1
    while stop < decodes and common[stop]:
        stop += 1
    return first, stop


@inline
def _worth_sharing(shared: int, lengths: Pointer, members: int, window: int) -> bool:
    """Whether the part of the prefix in every window is over half of that in the oldest one."""
    shortest = longest = lengths[0]
    for index in range(members):
        shortest, longest = min(shortest, lengths[index]), max(longest, lengths[index])
    return bool(2 * (shared - _oldest(longest, window)) > shared - _oldest(shortest, window))


@inline
def _members_per_item(
    lengths: Pointer, decodes: int, first: int, stop: int, kv_heads: int, group: int, threads: int
) -> int:
    """As many as fit, unless that would leave threads idle."""
    work, all_work, members = 0, 0, stop - first
    for index in range(decodes):
        work += lengths[index] if first <= index < stop else 0
        all_work += lengths[index]
    # All of the work would be cut to share out evenly, or until an odd item mattered little.
    cuts = min(threads // math.gcd(threads, kv_heads), _ceil_div(4 * threads, kv_heads))
    pieces = max(_ceil_div(members, MAX_ROWS // group), _ceil_div(cuts * work, all_work))
    fewest = TALL // group if kv_heads >= threads else 1  # A tall tile costs little over a short.
    return int(max(fewest, _ceil_div(members, pieces)))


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
    lookahead: Pointer,
    looks_ahead: int,
    common: Pointer,
    threads: int,
    decodes: int,
    tiles: int,
    tile_tokens: int,
    kv_heads: int,
    group: int,
    page_size: int,
    head_size: int,
    width: int,
    kind: int,
    has_sinks: int,
    sinks: Pointer,
    has_logs: int,
    logs: Pointer,
    window: int,
    scale: float,
    softcap: float,
) -> None:
    """`threads` is used to split cascade groups. If it is 0, `common` is not read.

    If it `looks_ahead` and has a window, `tile_tokens` must be 1.
    """
    sequence, kv_head = divmod(item, kv_heads)
    tile = shared = 0
    if sequence >= decodes:
        sequence, from_end = divmod(sequence - decodes, tiles)
        # Later tokens cost more. Taking them first lets the threads finish together.
        sequence, tile = sequence + decodes, tiles - 1 - from_end
    first_token = query_starts[sequence] + tile * tile_tokens
    tokens = min(tile_tokens, query_starts[sequence + 1] - first_token)
    if threads and sequence < decodes:
        leader, stop = _cascade_group(sequence, decodes, common)
        prefix = common[stop - 1] * page_size // BLOCK * BLOCK
        if prefix and _worth_sharing(prefix, lengths + leader, stop - leader, window):
            # A launch knows only shapes, so every decode has an item. Most in a group are idle.
            each = _members_per_item(lengths, decodes, leader, stop, kv_heads, group, threads)
            tokens, shared = 0 if (sequence - leader) % each else min(each, stop - sequence), prefix
    if tokens <= 0:
        return

    if looks_ahead and window:
        window += lookahead[first_token]
    count, factor = tokens * group, np.float32(scale * LOG2_E)
    rows = rows_in(scratch(_ROWS_BUFFER), MAX_ROWS, head_size, head_size)
    first_end = lengths[sequence] + first_token + 1 - query_starts[sequence + 1]
    shortest = lengths[sequence]
    for row in range(padded(count)):
        token, member = divmod(min(row, count - 1), group)
        query = queries + (first_token + token) * query_stride
        ahead = lookahead[first_token + token] if looks_ahead else 0
        begin(rows, row, lengths[sequence + token] if shared else first_end + token + ahead)
        set_query(rows, row, 0, query + (kv_head * group + member) * head_size, head_size, factor)
        shortest = min(shortest, rows.ends[row])

    kv = kv + kv_head * 2 * page_size * width
    head = Head(kv, page_stride, page_size, head_size, width, kind)
    first, end = _oldest(shortest, window), shared if shared else rows.ends[count - 1]
    _attend_range(rows, count, head, pages + page_starts[sequence], first, end, window, softcap)

    own = rows_in(scratch(_ROWS_BUFFER), MAX_ROWS, head_size, head_size)
    for token in range(tokens):
        done, top = rows, token * group
        if shared:
            for member in range(padded(group)):
                copy_row(own, member, rows, top + min(member, group - 1))
            table = pages + page_starts[sequence + token]
            _attend_range(own, group, head, table, shared, own.ends[0], window, softcap)
            done, top = own, 0
        first_row = ((first_token + token) * kv_heads + kv_head) * group
        for member in range(group):
            if has_sinks:
                add_sink(done, top + member, sinks[kv_head * group + member])
            if has_logs:
                logs[first_row + member] = log_sum_exp(done, top + member)
            finish(done, top + member, out + (first_row + member) * head_size)
