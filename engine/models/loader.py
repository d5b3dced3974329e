"""Taking weights from a checkpoint to the device, in a way that can be done again in place."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models.checkpoint import Checkpoint
from engine.models.quantization import Quantizer
from engine_kernels.ops import Ops
from engine_kernels.weights import Matrix, Weight, join_rows

if TYPE_CHECKING:
    from engine.models.linear import Linear

Held = TypeVar("Held", Tensor, Matrix)


class Source(NamedTuple):
    checkpoint: Checkpoint
    quantizer: Quantizer

    def joined(self, outputs: Mapping[str, int], inputs: int) -> Weight:
        """The weights of these modules, one above the other."""
        parts = [self.quantizer.read(module, count, inputs) for module, count in outputs.items()]
        try:
            return join_rows(parts)
        except ValueError as error:
            raise EngineError(f"{', '.join(outputs)}: {error}") from None


class Slot(NamedTuple):
    """Something on the device, the tensors that it was made from, and how."""

    held: Tensor | Matrix
    names: list[str]
    make: Callable[[Source], Tensor | Matrix]

    def refill(self, source: Source) -> None:
        for old, new in zip(tensors_of(self.held), tensors_of(self.make(source)), strict=True):
            old.copy_(new)


def tensors_of(held: Tensor | Matrix) -> list[Tensor]:
    return [held] if isinstance(held, Tensor) else held.tensors


class Loader:
    def __init__(
        self, ops: Ops, checkpoint: Checkpoint, quantizer: Callable[[Checkpoint], Quantizer]
    ) -> None:
        self.ops = ops
        self.checkpoint = checkpoint
        self.slots: list[Slot] = []
        self.linears: list[Linear] = []
        """Those that an adapter may change."""
        self.twins: dict[str, str] = {}
        """Tensors that a checkpoint may hold as copies of others."""
        self._quantizer = quantizer
        self.source = self.source_of(checkpoint)

    def source_of(self, checkpoint: Checkpoint) -> Source:
        return Source(checkpoint, self._quantizer(checkpoint))

    def hold(self, make: Callable[[Source], Held]) -> Held:
        """`make` must read only from the source that it is given, and keep none of it."""
        with self.checkpoint.watch() as names:
            held = make(self.source)
        self.slots.append(Slot(held, names, make))
        return held

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self.hold(lambda s: self.ops.pack(s.quantizer.read(module, outputs, inputs)))

    def exact_matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        """One too small and too telling to be quantized."""
        name = f"{module}.weight"
        return self.hold(lambda s: self.ops.pack(s.checkpoint.take(name, outputs, inputs)))

    def vector(self, name: str, size: int, offset: float = 0.0) -> Tensor:
        """As float32."""
        return self.hold(
            lambda s: s.checkpoint.take(name, size).to(self.ops.device, torch.float32) + offset
        )
