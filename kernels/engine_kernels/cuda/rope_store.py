"""Rotary embedding, fused with the write of keys and values to their pages."""

import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.tiling import ceil_div, power_of_two
from engine_kernels.ops import Batch

HEADS_PER_PROGRAM = 32


def rope_and_store(qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
    _, kv_heads, _, page_size, head_size = kv.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // head_size
    query_heads = heads - 2 * kv_heads
    _rope_and_store[(ceil_div(tokens * heads, HEADS_PER_PROGRAM),)](
        qkv,
        rope,
        kv,
        batch.positions,
        batch.slots,
        tokens,
        qkv.stride(0),
        rope.stride(0),
        kv.stride(0),
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        HEADS=HEADS_PER_PROGRAM,
        PAIRS=power_of_two(head_size // 2),
        enable_fp_fusion=True,
    )
    return qkv[:, : query_heads * head_size]


@triton.jit(do_not_specialize=["positions", "slots", "tokens"])
def _rope_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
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
    """Handle a run of heads, of any kind and any token. Queries are rotated in place."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    index = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    token = (index // (QUERY_HEADS + 2 * KV_HEADS)).to(tl.int64)
    head = index % (QUERY_HEADS + 2 * KV_HEADS)
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (token < tokens) & (pair < HALF)
    is_query = head < QUERY_HEADS
    is_value = head >= QUERY_HEADS + KV_HEADS
    position = tl.load(positions + token, token < tokens).to(tl.int64)
    slot = tl.load(slots + token, token < tokens)

    source = qkv + token * qkv_stride + head * HEAD_SIZE + pair
    a = tl.load(source, inside).to(tl.float32)
    b = tl.load(source + HALF, inside).to(tl.float32)
    cos = tl.load(rope + position * rope_stride + pair, inside)
    sin = tl.load(rope + position * rope_stride + HALF + pair, inside)
    first = tl.where(is_value, a, a * cos - b * sin)
    second = tl.where(is_value, b, b * cos + a * sin)
    tl.store(source, first, inside & is_query)
    tl.store(source + HALF, second, inside & is_query)

    page = kv + (slot // PAGE_SIZE).to(tl.int64) * page_stride
    plane = (head - QUERY_HEADS) % KV_HEADS * 2 + is_value.to(tl.int32)
    target = page + (plane * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_SIZE + pair
    stored = inside & ~is_query & (slot >= 0)
    tl.store(target, first, stored)
    tl.store(target + HALF, second, stored)
