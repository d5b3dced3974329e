"""Operations that treat each token's row by itself."""

import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.tiling import ceil_div, power_of_two


def rms_norm(x: Tensor, weight: Tensor, eps: float, add: Tensor | None) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    block = power_of_two(width)
    _rms_norm[(rows,)](
        out,
        x,
        add,
        weight,
        x.stride(0),
        0 if add is None else add.stride(0),
        eps,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    add: tl.tensor | None,
    weight: tl.tensor,
    x_stride: tl.tensor,
    add_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, inside, other=0.0)
    gains = tl.load(weight + columns, inside)
    if add is not None:
        values += tl.load(add + row * add_stride + columns, inside, other=0.0)
        tl.store(x + row * x_stride + columns, values, inside)
    values = values.to(tl.float32)
    normalized = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, normalized * gains, inside)


def silu_mul(x: Tensor) -> Tensor:
    rows, width, block = x.shape[0], x.shape[1] // 2, 1024
    out = x.new_empty(rows, width)
    _silu_mul[(rows * ceil_div(width, block),)](
        out, x, x.stride(0), WIDTH=width, BLOCK=block, enable_fp_fusion=True
    )
    return out


@triton.jit
def _silu_mul(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(x + row * x_stride + columns, inside).to(tl.float32)
    up = tl.load(x + row * x_stride + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
