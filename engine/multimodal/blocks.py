"""Cutting a tower's large operations into blocks, between which it can pause.

One layer can take seconds on a large image, so pausing between layers would not do. A block's size
follows from the shapes and the kind of device alone, so no pause changes a bit.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

BLOCK_FLOPS = {"cpu": 1 << 31, "cuda": 1 << 39}
"""Some tens of milliseconds of one core, or a few of a GPU."""

Pause = Callable[[], None]

_CONVOLUTIONS = F.conv1d, F.conv2d, F.conv3d


class InBlocks(TorchFunctionMode):
    """Calls `pause` before each operation or block. The processor's work comes before the first."""

    def __init__(self, device: torch.device, pause: Pause) -> None:
        super().__init__()
        self._device, self._flops, self._pause = device, BLOCK_FLOPS[device.type], pause
        self._started = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            x, weight, *rest = args
            rows, flops = x.reshape(-1, x.shape[-1]), 2 * weight.numel()
            y = self._by_rows(lambda part: func(part, weight, *rest, **kwargs), rows, flops)
            return y.view(*x.shape[:-1], y.shape[-1])
        if func in _CONVOLUTIONS:
            x, weight, *rest = args
            flops = 2 * len(weight) * x[0].numel()  # for patches, which do not overlap
            return self._by_rows(lambda part: func(part, weight, *rest, **kwargs), x, flops)
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if self._started:
            self._pause()
        return func(*args, **kwargs)

    def _by_rows(self, compute: Callable[[Tensor], Tensor], x: Tensor, row_flops: int) -> Tensor:
        y = None
        for (rows,) in self._blocks(_slices(len(x), self._flops // row_flops)):
            part = compute(x[rows])
            if len(part) == len(x):
                y = part.contiguous()
                continue
            y = part.new_empty(len(x), *part.shape[1:]) if y is None else y
            y[rows] = part
        assert y is not None
        return y

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **how: Any
    ) -> Tensor:
        """By heads, and by queries if one head is too much. Its keys then stay in the cache."""
        (batch, heads, queries, size), keys = query.shape, key.shape[2]
        fitting = self._flops // (4 * batch * keys * size)
        if how.get("is_causal") or key.shape[1] != heads:
            fitting = heads * queries  # no tower has these, which could not be cut like this
        mask = None if attn_mask is None else attn_mask.expand(batch, heads, queries, keys)
        y = query.new_empty(batch, queries, heads, value.shape[3]).transpose(1, 2)
        cuts = _slices(heads, fitting // queries), _slices(queries, fitting)
        for some, rows in self._blocks(*cuts):
            own = None if mask is None else mask[:, some, rows]
            parts = query[:, some, rows], key[:, some], value[:, some]
            y[:, some, rows] = F.scaled_dot_product_attention(*parts, own, **how)
        return y

    def _blocks(self, *axes: Sequence[slice]) -> Iterator[tuple[slice, ...]]:
        self._started = True
        for block in product(*axes):
            self._pause()
            yield block
            if self._device.type == "cuda":  # or the host would queue a whole image in one turn
                torch.cuda.current_stream(self._device).synchronize()


def _slices(count: int, size: int) -> list[slice]:
    size = max(1, size)
    return [slice(start, start + size) for start in range(0, max(1, count), size)]
