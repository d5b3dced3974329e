"""Rotary embedding, fused with the write of keys and values to their pages."""

from engine_kernels.cpu.compiler import Pointer
from engine_kernels.cpu.rowwise import rows_of
from engine_kernels.cpu.vectors import LANES, load, store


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
    half = turned // 2
    for row in rows_of(item, rows):
        source = qkv + row * qkv_stride
        cos = rope + positions[row] * turned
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
