"""Multi-head latent attention (MLA), in which every head reads the same slots.

A slot is a latent and then a key. A work item is a run of one sequence's rows, a row being one head
of one token. They share the cost of transposing each block.
"""

from typing import Any

import numpy as np

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.online_softmax import (
    BLOCK,
    Block,
    Prefetch,
    attend_block,
    begin,
    finish,
    log_sum_exp,
    padded,
    rows_in,
    set_query,
    strip_at,
)
from engine_kernels.cpu.rope_store import rotate
from engine_kernels.cpu.rowwise import LOG2_E, rows_of
from engine_kernels.cpu.simd import LANES, SQUARE, load, scratch, store, transpose

MAX_ROWS = 48
MAX_SLOT_SIZE = 640

_ROWS_BUFFER, _KEYS_BUFFER = MAX_ROWS * (2 * MAX_SLOT_SIZE + LANES + 2), BLOCK * MAX_SLOT_SIZE


def rope_and_store(
    item: int,
    rows: int,
    queries: Pointer,
    query_stride: int,
    latents: Pointer,
    latent_stride: int,
    keys: Pointer,
    key_stride: int,
    rope: Pointer,
    positions: Pointer,
    slots: Pointer,
    kv: Pointer,
    page_stride: int,
    heads: int,
    page_size: int,
    latent_size: int,
    key_size: int,
) -> None:
    for row in rows_of(item, rows):
        angles, key = rope + positions[row] * key_size, keys + row * key_stride
        for head in range(heads):
            rotate(queries + row * query_stride + head * key_size, angles, key_size)
        if slots[row] < 0:
            continue
        rotate(key, angles, key_size)
        page, offset = divmod(slots[row], page_size)
        slot = kv + page * page_stride + offset * (latent_size + key_size)
        for i in range(0, latent_size, LANES):
            store(slot + i, load(latents + row * latent_stride + i))
        for i in range(key_size):
            store(slot + latent_size + i, key[i])


@inline
def _transposed(source: Any, position: int, to: Pointer) -> Pointer:
    """Return the strip of slots at a position, having copied it as [size, 16]."""
    kv, pages, stride, page_size, size = source
    page, offset = strip_at(kv, pages, stride, page_size, position)
    slots = page + offset * size
    for slot in range(0, LANES, SQUARE):
        for i in range(0, size, SQUARE):
            transpose(slots + slot * size + i, size, to + i * LANES + slot, LANES)
    return slots


def attention(
    item: int,
    queries: Pointer,
    query_stride: int,
    rotated: Pointer,
    rotated_stride: int,
    kv: Pointer,
    page_stride: int,
    query_starts: Pointer,
    lengths: Pointer,
    page_starts: Pointer,
    pages: Pointer,
    out: Pointer,
    looks_ahead: int,
    lookahead: Pointer,
    has_logs: int,
    logs: Pointer,
    decodes: int,
    decode_runs: int,
    runs: int,
    run_rows: int,
    heads: int,
    page_size: int,
    latent_size: int,
    key_size: int,
    scale: float,
) -> None:
    sequence, run = divmod(item, decode_runs)
    if sequence >= decodes:
        sequence, from_end = divmod(item - decodes * decode_runs, runs)
        sequence, run = sequence + decodes, runs - 1 - from_end
    first = query_starts[sequence] * heads + run * run_rows
    count = min(run_rows, query_starts[sequence + 1] * heads - first)
    if count <= 0:
        return

    size, factor = latent_size + key_size, np.float32(scale * LOG2_E)
    rows = rows_in(scratch(_ROWS_BUFFER), MAX_ROWS, size, latent_size)
    for row in range(padded(count)):
        token, head = divmod(first + min(row, count - 1), heads)
        ahead = lookahead[token] if looks_ahead else 0
        begin(rows, row, lengths[sequence] + token + ahead + 1 - query_starts[sequence + 1])
        query = queries + token * query_stride + head * latent_size
        set_query(rows, row, 0, query, latent_size, factor)
        query = rotated + token * rotated_stride + head * key_size
        set_query(rows, row, latent_size, query, key_size, factor)

    buffer, apart, end = scratch(_KEYS_BUFFER), size * LANES, rows.ends[count - 1]
    keys = buffer, buffer + apart, buffer + 2 * apart, buffer + 3 * apart
    pages, last = pages + page_starts[sequence], (end - 1) // LANES * LANES
    source = kv, pages, page_stride, page_size, size
    for start in range(0, end, BLOCK):
        a = _transposed(source, start, keys[0])
        b = _transposed(source, min(start + LANES, last), keys[1])
        c = _transposed(source, min(start + 2 * LANES, last), keys[2])
        d = _transposed(source, min(start + 3 * LANES, last), keys[3])
        block = Block(keys, (a, b, c, d), min(BLOCK, end - start), LANES, size)
        attend_block(block, rows, count, Prefetch(keys, keys, 0), start, 0, 0.0)

    for row in range(count):
        if has_logs:
            logs[first + row] = log_sum_exp(rows, row)
        finish(rows, row, out + (first + row) * latent_size)
