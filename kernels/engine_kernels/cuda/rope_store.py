"""Rotary embedding, fused with the write of keys and values to their pages."""

import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.tiling import ceil_div, power_of_two
from engine_kernels.ops import Batch

HEADS_PER_PROGRAM = 16


def rope_and_store(qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
    _, kv_heads, _, page_size, head_size = kv.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // head_size
    query_heads = heads - 2 * kv_heads
    _rope_and_store[(tokens, ceil_div(heads, HEADS_PER_PROGRAM))](
        qkv,
        rope,
        kv,
        batch.positions,
        batch.slots,
        qkv.stride(0),
        rope.stride(0),
        kv.stride(0),
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        HEADS=HEADS_PER_PROGRAM,
        PAIRS=power_of_two(head_size // 2),
    )
    return qkv[:, : query_heads * head_size]


@triton.jit(do_not_specialize=["positions", "slots"])
def _rope_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    qkv_stride: tl.tensor,
    rope_stride: tl.tensor,
    page_stride: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Handle some of one token's heads, of any kind. Queries are rotated in place."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    slot = tl.load(slots + token)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (head < QUERY_HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query = head < QUERY_HEADS
    is_value = head >= QUERY_HEADS + KV_HEADS

    source = qkv + token * qkv_stride + head * HEAD_SIZE + pair
    a = tl.load(source, inside).to(tl.float32)
    b = tl.load(source + HALF, inside).to(tl.float32)
    cos = tl.load(rope + position * rope_stride + pair, pair < HALF)
    sin = tl.load(rope + position * rope_stride + HALF + pair, pair < HALF)
    first = tl.where(is_value, a, a * cos - b * sin)
    second = tl.where(is_value, b, b * cos + a * sin)
    tl.store(source, first, inside & is_query)
    tl.store(source + HALF, second, inside & is_query)

    if slot >= 0:
        page = kv + (slot // PAGE_SIZE).to(tl.int64) * page_stride
        plane = (head - QUERY_HEADS) % KV_HEADS * 2 + is_value.to(tl.int32)
        target = page + (plane * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_SIZE + pair
        tl.store(target, first, inside & ~is_query)
        tl.store(target + HALF, second, inside & ~is_query)
