"""Paged attention that reads pages in place.

An item is a few tokens of one sequence under one KV head, with a row for each token and query head.
"""

import numpy as np

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.folding import (
    BLOCK,
    Block,
    begin,
    finish,
    fold,
    padded,
    rows_in,
    set_query,
    strip_at,
)
from engine_kernels.cpu.lanes import as_integers
from engine_kernels.cpu.rowwise import LOG2_E
from engine_kernels.cpu.vectors import LANES, scratch

MAX_ROWS = 96
MAX_HEAD_SIZE = 256

_ROOM = MAX_ROWS * (2 * MAX_HEAD_SIZE + LANES + 1)


@inline
def _block_at(
    kv: Pointer, pages: Pointer, stride: int, page_size: int, head_size: int, start: int, end: int
) -> Block:
    last = (end - 1) // LANES * LANES
    a, i = strip_at(kv, pages, stride, page_size, min(start, last))
    b, j = strip_at(kv, pages, stride, page_size, min(start + LANES, last))
    c, k = strip_at(kv, pages, stride, page_size, min(start + 2 * LANES, last))
    d, m = strip_at(kv, pages, stride, page_size, min(start + 3 * LANES, last))
    values = (
        a + (page_size + i) * head_size,
        b + (page_size + j) * head_size,
        c + (page_size + k) * head_size,
        d + (page_size + m) * head_size,
    )
    return Block(
        (a + i, b + j, c + k, d + m), values, min(BLOCK, end - start), page_size, head_size
    )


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

    count, factor = tokens * group, np.float32(scale * LOG2_E)
    rows = rows_in(scratch(_ROOM), as_integers(scratch(MAX_ROWS)), MAX_ROWS, head_size, head_size)
    for row in range(padded(count)):
        token, member = divmod(min(row, count - 1), group)
        query = queries + (first_token + token) * query_stride
        begin(rows, row, first_position + token + 1)
        set_query(rows, row, 0, query + (kv_head * group + member) * head_size, head_size, factor)

    reach = window if window else end
    for start in range(max(0, first_position + 1 - reach) // BLOCK * BLOCK, end, BLOCK):
        block = _block_at(kv, pages, page_stride, page_size, head_size, start, end)
        ahead = _block_at(kv, pages, page_stride, page_size, head_size, start + BLOCK, end)
        fold(rows, count, block, ahead, start, window, softcap)

    for row in range(count):
        token, member = divmod(row, group)
        head = ((first_token + token) * kv_heads + kv_head) * group + member
        finish(rows, row, out + head * head_size)
