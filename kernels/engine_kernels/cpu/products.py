"""Launching matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from engine_kernels.cpu import linear, rowwise
from engine_kernels.cpu.launcher import Launcher, ceil_div
from engine_kernels.cpu.linear import PANEL
from engine_kernels.ops import Groups
from engine_kernels.weights import Matrix, Weight, widen

_BLOCK_BYTES = 256 << 10  # a block of input rows stays in the second-level cache
_MOST_WORK = 1 << 23  # multiply-adds in an item: few enough to share evenly
_LEAST_WORK = 1 << 15  # and enough to hide taking it
_NO_STARTS = torch.zeros(1, dtype=torch.int32)


class Products(Launcher):
    def pack(self, weight: Weight) -> Matrix:
        stack = self.stack([weight])
        return replace(stack, data=stack.data[0])

    def stack(self, weights: Sequence[Weight]) -> Matrix:
        outputs, inputs = weights[0].shape
        data = self._lasting(self.weight_dtype, len(weights), ceil_div(outputs, PANEL), inputs)
        paired = int(self.weight_dtype == torch.bfloat16)
        for weight, panels in zip(weights, data, strict=True):
            source = widen(weight).to(self.weight_dtype).contiguous()
            self._launch(linear.pack, len(panels), source, panels, outputs, inputs, paired)
        return Matrix(data, outputs, inputs)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        y = self._empty(len(tokens), table.inputs)
        self._launch(linear.embed, len(tokens), table.data, tokens, y, table.inputs)
        return y

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        y = self._multiply(x, weight)
        if bias is not None:
            self._for_rows(rowwise.add_bias, y, y, y.stride(0), bias, weight.outputs)
        return _leading(y, weight.outputs)

    def grouped_linear(self, x: Tensor, stack: Matrix, groups: Groups) -> Tensor:
        return _leading(self._multiply(x, stack, groups.starts), stack.outputs)

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        rows, heads = x.shape[0], stack.data.shape[0]
        padded = self._multiply(x, stack, heads=heads)
        if stack.outputs % PANEL == 0:
            return padded
        y = self._empty(rows, heads * stack.outputs)
        self._launch(linear.trim, rows, padded, y, heads, padded.shape[1] // heads, stack.outputs)
        return y

    def _multiply(
        self, x: Tensor, weight: Matrix, starts: Tensor = _NO_STARTS, heads: int = 1
    ) -> Tensor:
        """The product, with all the columns of the weight's last panel."""
        rows, inputs, panels = x.shape[0], weight.inputs, ceil_div(weight.outputs, PANEL)
        y, groups = self._empty(rows, heads * panels * PANEL), starts.shape[0] - 1
        blocks, block_rows, run = self._share_out(rows, inputs, panels, groups)
        self._launch(
            linear.linear,
            heads * blocks * ceil_div(panels, run),
            *(x, x.stride(0), weight.data, y, y.shape[1], inputs),
            *(starts, groups, rows, panels, block_rows, run),
        )
        return y

    def _share_out(self, rows: int, inputs: int, panels: int, groups: int) -> tuple[int, int, int]:
        """The most blocks of rows that there can be, and the rows and panels of an item."""
        even = ceil_div(4 * rows * inputs, _BLOCK_BYTES) or 1
        block_rows = ceil_div(rows, even * linear.ROWS) * linear.ROWS or 1
        filled = min(groups or 1, rows)
        blocks = filled + (rows - filled) // block_rows
        panel_work = min(block_rows, ceil_div(rows, filled or 1) or 1) * inputs * PANEL
        fair = max(ceil_div(panels, 3 * self._team.threads), _LEAST_WORK // (inputs * PANEL))
        run = max(1, min(_MOST_WORK // panel_work, fair))
        if rows == filled:
            run += -run % linear.ABREAST
        return blocks, block_rows, run

    def _lasting(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Zeros of [*shape, PANEL]."""
        buffer = self._weights.take(prod(shape) * PANEL * dtype.itemsize)
        return torch.from_numpy(buffer).view(dtype).view(*shape, PANEL)


def _leading(y: Tensor, columns: int) -> Tensor:
    return y if y.shape[1] == columns else y[:, :columns]
