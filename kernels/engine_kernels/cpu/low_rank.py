"""Both products of a LoRA update in one pass, reading and writing each token's row in place."""

from typing import Any

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.linear import PANEL, ROWS, find_rows, multiply
from engine_kernels.cpu.vectors import LANES, load, scratch, store, zero_tile

ROWS_PER_ITEM = 4 * ROWS

_NARROW = 512 + 2 * PANEL  # the largest rank, and the rest of the panels that it lies in
_NARROW_ROOM, _WIDE_ROOM = ROWS * _NARROW, ROWS * PANEL


@inline
def _update(
    zeros: Any,
    x: Pointer,
    x_stride: int,
    y: Pointer,
    y_stride: int,
    down: Pointer,
    up: Pointer,
    sizes: tuple[int, int, int, int],
) -> None:
    inputs, skipped, rank, outputs = sizes
    narrow, wide = scratch(_NARROW_ROOM), scratch(_WIDE_ROOM)
    for column in range(0, skipped + rank, PANEL):
        multiply(zeros, x, x_stride, down + column * inputs, inputs, narrow + column, _NARROW)
    for column in range(0, outputs, PANEL):
        multiply(zeros, narrow + skipped, _NARROW, up + column * rank, rank, wide, PANEL)
        for row in range(len(zeros)):
            for lane in range(0, min(PANEL, outputs - column), LANES):
                target = y + (row * y_stride + column + lane)
                store(target, load(target) + load(wide + (row * PANEL + lane)))


def add(
    item: int,
    x: Pointer,
    x_stride: int,
    y: Pointer,
    y_stride: int,
    starts: Pointer,
    sources: Pointer,
    groups: int,
    down: Pointer,
    down_stride: int,
    up: Pointer,
    up_stride: int,
    inputs: int,
    first_rank: int,
    rank: int,
    outputs: int,
) -> None:
    """A tile's rows must lie evenly apart, as a prompt's do, and as any two do."""
    group, row, stop = find_rows(item, starts, groups, 0, ROWS_PER_ITEM)
    skipped = first_rank % PANEL
    down, up = (
        down + (group * down_stride + (first_rank - skipped) * inputs),
        up + group * up_stride,
    )
    sizes = inputs, skipped, rank, outputs
    while row < stop:
        a, b = x + sources[row] * x_stride, y + sources[row] * y_stride
        if row + ROWS <= stop and sources[row + ROWS - 1] - sources[row] == ROWS - 1:
            _update(zero_tile(ROWS, PANEL), a, x_stride, b, y_stride, down, up, sizes)
            row += ROWS
        elif row + 2 <= stop:
            gap = sources[row + 1] - sources[row]
            _update(zero_tile(2, PANEL), a, gap * x_stride, b, gap * y_stride, down, up, sizes)
            row += 2
        else:
            _update(zero_tile(1, PANEL), a, x_stride, b, y_stride, down, up, sizes)
            row += 1
