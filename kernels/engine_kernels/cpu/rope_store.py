"""Rotary embedding, fused with the write of keys and values to their pages."""

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.rowwise import rows_of
from engine_kernels.cpu.vectors import LANES, load, store


@inline
def rotate(head: Pointer, angles: Pointer, width: int) -> None:
    half = width // 2
    a, b, cos, sin = head, head + half, angles, angles + half
    for i in range(half):
        a[i], b[i] = a[i] * cos[i] - b[i] * sin[i], b[i] * cos[i] + a[i] * sin[i]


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
    turned: int,
) -> None:
    """Keys are stored as [head_size, page_size], so that attention reads 16 tokens at a time."""
    for row in rows_of(item, rows):
        source = qkv + row * qkv_stride
        for head in range(heads + kv_heads):
            rotate(source + head * head_size, rope + positions[row] * turned, turned)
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
