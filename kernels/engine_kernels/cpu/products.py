"""Launching matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine_kernels.cpu import linear, rowwise
from engine_kernels.cpu.launcher import Launcher, ceil_div
from engine_kernels.ops import Groups
from engine_kernels.weights import Matrix, Weight, widen

_BLOCK_BYTES = 256 << 10  # a block of input rows stays in the second-level cache
_ITEM_WORK = 1 << 23  # multiply-adds: enough to hide taking an item, few enough to share evenly


class Products(Launcher):
    def pack(self, weight: Weight) -> Matrix:
        outputs, inputs = weight.shape
        shape = ceil_div(outputs, linear.PANEL), inputs, linear.PANEL
        buffer = self._weights.take(shape[0] * inputs * linear.PANEL * self.weight_dtype.itemsize)
        panels = torch.from_numpy(buffer).view(self.weight_dtype).view(shape)
        weight, paired = (
            widen(weight).to(self.weight_dtype).contiguous(),
            self.weight_dtype == torch.bfloat16,
        )
        self._launch(linear.pack, len(panels), weight, panels, outputs, inputs, int(paired))
        return Matrix(panels, outputs, inputs)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        y = self._empty(len(tokens), table.inputs)
        self._launch(linear.embed, len(tokens), table.data, tokens, y, table.inputs)
        return y

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        rows, inputs, panels = x.shape[0], weight.inputs, weight.data.shape[0]
        y = self._empty(rows, panels * linear.PANEL)
        blocks = ceil_div(4 * rows * inputs, _BLOCK_BYTES) or 1
        block_rows = ceil_div(rows, blocks * linear.ROWS) * linear.ROWS or 1
        affordable = _ITEM_WORK // (block_rows * inputs * linear.PANEL)
        run = max(1, min(affordable, ceil_div(panels, 3 * self._team.threads)))
        if rows == 1:
            run += -run % linear.ABREAST
        items = ceil_div(rows, block_rows) * ceil_div(panels, run)
        operands = x, x.stride(0), weight.data, y, rows, inputs, panels, block_rows, run
        self._launch(linear.linear, items, *operands)
        if bias is not None:
            self._for_rows(rowwise.add_bias, y, y, y.stride(0), bias, weight.outputs)
        return y if y.shape[1] == weight.outputs else y[:, : weight.outputs]

    def stack(self, weights: Sequence[Weight]) -> Matrix:
        raise NotImplementedError

    def grouped_linear(self, x: Tensor, stack: Matrix, groups: Groups) -> Tensor:
        raise NotImplementedError

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        raise NotImplementedError
