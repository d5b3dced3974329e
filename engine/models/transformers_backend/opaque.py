"""Calling our kernels from a model's code in a way that torch.compile does not look into."""

from collections.abc import Callable
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from engine_kernels.ops import Ops

_CALLS: WeakValueDictionary[str, "OpaqueCall"] = WeakValueDictionary()
_NUMBERS = count()
_ORDER = torch.zeros(1)
"""Each call claims to write this, so that none is moved: attention takes its regions in turn."""


class OpaqueCall:
    """A function of tensors and numbers, which returns a new tensor.

    Compiled code has it as one custom operation, so a whole forward pass stays one graph.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self._name = function, str(next(_NUMBERS))
        _CALLS[self._name] = self

    def __call__(
        self, tensors: list[Tensor], numbers: list[float], shape: list[int], dtype: torch.dtype
    ) -> Tensor:
        """`shape` and `dtype` are the result's."""
        if not torch.compiler.is_compiling():
            return self.function(*tensors, *numbers)
        return _call(self._name, tensors, _ORDER, numbers, shape, dtype)


def as_rows(x: Tensor, ops: Ops) -> Tensor:
    """In the form that the kernels take."""
    return x.reshape(-1, x.shape[-1]).to(ops.activation_dtype).contiguous()


@torch.library.custom_op("kvtier::call", mutates_args=["order"])
def _call(
    name: str,
    tensors: list[Tensor],
    order: Tensor,
    numbers: list[float],
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    return _CALLS[name].function(*tensors, *numbers).contiguous()


@_call.register_fake
def _empty_result(
    name: str,
    tensors: list[Tensor],
    order: Tensor,
    numbers: list[float],
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)
