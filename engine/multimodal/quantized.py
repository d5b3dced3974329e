"""A tower's linear layers with quantized weights, on our kernels."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.models.quantization import Quantizer
from engine.models.weight_loader import WeightLoader, WeightSource
from engine_kernels.weights import Matrix

_IN_A_LAYER = re.compile(r"(^|\.)(layers|blocks)\.\d+\.")
_ALIGNMENT = 32  # of the kernels' groups. Towers have sizes such as 3420 and 4304.
_WARM_UP_ROWS = 1, 64


def linears_in_layers(module: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    """The patch embedding and the projector are left out: they are small, and sensitive."""
    for name, part in module.named_modules():
        if type(part) is nn.Linear and _IN_A_LAYER.search(name):
            yield name, part


class QuantizedWeight:
    """Stands for a linear module's weight, and sends `F.linear` on it to our kernels."""

    def __init__(self, loader: WeightLoader, method: str, module: str, shape: torch.Size) -> None:
        self._ops, self.shape = loader.ops, shape
        self.dtype, self.device = loader.ops.activation_dtype, loader.ops.device
        self._padding = 0, -shape[1] % _ALIGNMENT

        def read(source: WeightSource) -> Matrix:
            weight = source.checkpoint.take(f"{module}.weight", *shape)
            padded = F.pad(weight, (*self._padding, 0, -shape[0] % _ALIGNMENT))
            return self._ops.pack(Quantizer(method).quantize(module, padded))

        self._matrix = loader.load(read)

    def numel(self) -> int:
        return self.shape.numel()

    def warm_up(self) -> None:
        """Compile its kernels now, since that would hold up the steps."""
        for rows in _WARM_UP_ROWS:
            self._multiply(torch.zeros(rows, self.shape[1], dtype=self.dtype, device=self.device))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Tensor:
        if function is not F.linear:
            raise TypeError(f"{function.__name__} is given a quantized weight")
        x, weight, bias = args
        y = weight._multiply(x)
        return y.clone() if bias is None else y + bias  # which gives the kernels their buffer back

    def _multiply(self, x: Tensor) -> Tensor:
        rows = F.pad(x.to(self.dtype), self._padding).contiguous()
        return self._ops.linear(rows, self._matrix)[:, : self.shape[0]]
