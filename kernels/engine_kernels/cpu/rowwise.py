"""Kernels that treat each token's row alone. An item is ROWS_PER_ITEM rows."""

import math
from typing import Any

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.vectors import LANES, exp2, fma, load, maximum, splat, store, total

ROWS_PER_ITEM = 8
LOG2_E = math.log2(math.e)


@inline
def _rows_of(item: int, rows: int) -> Any:
    return range(item * ROWS_PER_ITEM, min(rows, (item + 1) * ROWS_PER_ITEM))


def take(
    item: int, rows: int, x: Pointer, x_stride: int, chosen: Pointer, y: Pointer, width: int
) -> None:
    for row in _rows_of(item, rows):
        for column in range(width):
            y[row * width + column] = x[chosen[row] * x_stride + column]


def rms_norm(
    item: int,
    rows: int,
    x: Pointer,
    x_stride: int,
    adding: int,
    add: Pointer,
    add_stride: int,
    weight: Pointer,
    y: Pointer,
    width: int,
    eps: float,
) -> None:
    for row in _rows_of(item, rows):
        source = x + row * x_stride
        squares = splat(0.0)
        for column in range(0, width, LANES):
            value = load(source + column)
            if adding:
                value = value + load(add + row * add_stride + column)
                store(source + column, value)
            squares = fma(value, value, squares)
        scale = 1 / math.sqrt(total(squares) / width + eps)
        for column in range(0, width, LANES):
            store(y + row * width + column, load(source + column) * scale * load(weight + column))


def silu_mul(item: int, rows: int, x: Pointer, x_stride: int, y: Pointer, width: int) -> None:
    for row in _rows_of(item, rows):
        source = x + row * x_stride
        for column in range(0, width, LANES):
            gate, up = load(source + column), load(source + width + column)
            decay = exp2(maximum(gate, -87.0) * -LOG2_E)
            store(y + row * width + column, gate * up / (decay + 1.0))


def rope_and_store(
    item: int,
    rows: int,
    qkv: Pointer,
    qkv_stride: int,
    rope: Pointer,
    positions: Pointer,
    slots: Pointer,
    kv: Pointer,
    page_stride: int,
    heads: int,
    kv_heads: int,
    page_size: int,
    head_size: int,
) -> None:
    """Keys are stored as [head_size, page_size], so that attention reads 16 tokens at a time."""
    half = head_size // 2
    for row in _rows_of(item, rows):
        source = qkv + row * qkv_stride
        cos = rope + positions[row] * head_size
        sin = cos + half
        for head in range(heads + kv_heads):
            a = source + head * head_size
            b = a + half
            for i in range(half):
                a[i], b[i] = a[i] * cos[i] - b[i] * sin[i], b[i] * cos[i] + a[i] * sin[i]
        if slots[row] < 0:
            continue
        page, offset = divmod(slots[row], page_size)
        for head in range(kv_heads):
            key = source + (heads + head) * head_size
            value = key + kv_heads * head_size
            keys = kv + page * page_stride + head * 2 * page_size * head_size
            values = keys + page_size * head_size
            for i in range(head_size):
                store(keys + i * page_size + offset, key[i])
            for i in range(0, head_size, LANES):
                store(values + offset * head_size + i, load(value + i))
