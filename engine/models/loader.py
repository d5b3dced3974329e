"""Taking weights from a checkpoint to the device, in a way that can be done again in place."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models.checkpoint import Checkpoint
from engine.models.quantization import Quantizer
from engine.models.shard import WHOLE, Part, Shard
from engine_kernels.ops import Ops
from engine_kernels.weights import Matrix, Weight, join_rows, take_columns, take_rows

if TYPE_CHECKING:
    from engine.models.linear import Linear

Held = TypeVar("Held", Tensor, Matrix)
Rows = Tensor | slice | None


class Source(NamedTuple):
    checkpoint: Checkpoint
    quantizer: Quantizer

    def joined(self, outputs: Mapping[str, int], inputs: int | Part, rows: Rows = None) -> Weight:
        """The weights of these modules, one above the other, or some of their rows."""
        inputs = Part.of(inputs)
        weights = {name: self.quantizer.read(name, n, inputs.whole) for name, n in outputs.items()}
        return cut(weights, inputs, rows)


def cut(weights: Mapping[str, Weight], inputs: Part, rows: Rows) -> Weight:
    """Weights are quantized whole and then cut, so a shard has the numbers of the whole model."""
    try:
        joined = take_columns(join_rows(list(weights.values())), inputs.span)
    except ValueError as error:
        raise EngineError(f"{', '.join(weights)}: {error}") from None
    return joined if rows is None else take_rows(joined, rows)


class Slot(NamedTuple):
    """Something on the device, the tensors that it was made from, and how."""

    held: Tensor | Matrix
    names: list[str]
    make: Callable[[Source], Tensor | Matrix]

    def refill(self, source: Source) -> None:
        for old, new in zip(tensors_of(self.held), tensors_of(self.make(source)), strict=True):
            old.copy_(new)


def stack_experts(ops: Ops, weights: list[Weight], module: str) -> Matrix:
    if len({(getattr(w, "format", None), getattr(w, "group", 0)) for w in weights}) > 1:
        raise EngineError(f"the experts of {module} must be quantized alike")
    return ops.stack(weights)


def tensors_of(held: Tensor | Matrix) -> list[Tensor]:
    return [held] if isinstance(held, Tensor) else held.tensors


class Loader:
    def __init__(
        self,
        ops: Ops,
        checkpoint: Checkpoint,
        quantizer: Callable[[Checkpoint], Quantizer],
        shard: Shard = WHOLE,
    ) -> None:
        self.ops = ops
        self.shard = shard
        self.checkpoint = checkpoint
        self.slots: list[Slot] = []
        self.linears: list[Linear] = []
        """Those that an adapter may change."""
        self.elsewhere: dict[str, tuple[int, int]] = {}
        """The `modules` of other devices."""
        self.twins: dict[str, str] = {}
        """Tensors that a checkpoint may hold as copies of others."""
        self.source = Source(checkpoint, quantizer(checkpoint))

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each that an adapter may name."""
        return self.elsewhere | {
            module: (outputs, linear.inputs)
            for linear in self.linears
            for module, outputs in linear.outputs.items()
        }

    def source_of(self, checkpoint: Checkpoint) -> Source:
        return Source(checkpoint, self.source.quantizer.over(checkpoint))

    def hold(self, make: Callable[[Source], Held]) -> Held:
        """`make` must read only from the source that it is given, and keep none of it."""
        with self.checkpoint.watch() as names:
            held = make(self.source)
        self.slots.append(Slot(held, names, make))
        return held

    def finish(self) -> None:
        """Call this when the model has taken its tensors, and before the checkpoint finishes."""
        quantizer = self.source.quantizer
        quantizer.finish(chain(*self.shard.gather(quantizer.modules, list[str])))
        self.shard.complete(self)

    def matrix(self, module: str, outputs: int, inputs: int, rows: Rows = None) -> Matrix:
        return self.hold(lambda s: self.ops.pack(s.joined({module: outputs}, inputs, rows)))

    def exact_matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        """One too small and too telling to be quantized."""
        name = f"{module}.weight"
        return self.hold(lambda s: self.ops.pack(s.checkpoint.take(name, outputs, inputs)))

    def vector(self, name: str, size: int, offset: float = 0.0) -> Tensor:
        """As float32."""
        return self.hold(
            lambda s: s.checkpoint.take(name, size).to(self.ops.device, torch.float32) + offset
        )
