"""Loading weights onto the device, and recording how, so that an update can reload them."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models.adapters.lora_target import LoRATarget
from engine.models.checkpoint import Checkpoint
from engine.models.quantization import Quantizer
from engine.models.quantization.formats import take_unused
from engine.models.shard import UNSHARDED, Part, Shard
from engine_kernels.ops import Ops
from engine_kernels.weights import Matrix, Weight, join_rows, parts_of, take_columns, take_rows

Loaded = TypeVar("Loaded", Tensor, Matrix)
Rows = Tensor | slice | None


class WeightSource(NamedTuple):
    """Where weights are read from: the model's checkpoint at first, and later an update."""

    checkpoint: Checkpoint
    quantizer: Quantizer

    def weight(self, module: str, outputs: int, inputs: int) -> Weight:
        return self.quantizer.read(self.checkpoint, module, outputs, inputs)

    def joined(self, outputs: Mapping[str, int], inputs: int | Part, rows: Rows = None) -> Weight:
        """The weights of these modules fused by rows, cut to the given `inputs` and `rows`."""
        inputs = Part.of(inputs)
        weights = {name: self.weight(name, n, inputs.total) for name, n in outputs.items()}
        return shard_weight(weights, inputs, rows)


def shard_weight(weights: Mapping[str, Weight], inputs: Part, rows: Rows) -> Weight:
    """Fuse and cut weights. They are quantized first, so a shard has the whole model's values."""
    try:
        joined = take_columns(join_rows(list(weights.values())), inputs.span)
    except ValueError as error:
        raise EngineError(f"{', '.join(weights)}: {error}") from None
    return joined if rows is None else take_rows(joined, rows)


class LoadedWeight(NamedTuple):
    """A weight on the device, the names of the tensors that it was made from, and how."""

    value: Tensor | Matrix
    names: list[str]
    make: Callable[[WeightSource], Tensor | Matrix]
    device: torch.device | None = None
    """Where it is while the model is awake. None for a weight of another rank."""

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors_of(self.value)

    def reload(self, source: WeightSource) -> None:
        olds, news = self.tensors, _tensors_of(self.make(source))
        if [old.shape for old in olds] != [new.shape for new in news]:
            raise EngineError(f"tensor {self.names[0]!r} is not quantized as it was at the start")
        for old, new in zip(olds, news, strict=True):
            old.copy_(new)


def are_alike(weights: list[Weight]) -> bool:
    kinds = {
        tuple((getattr(part, "format", None), getattr(part, "group", 0)) for part in parts_of(w))
        for w in weights
    }
    return len(kinds) <= 1


def stack_experts(ops: Ops, weights: list[Weight], module: str) -> Matrix:
    if not are_alike(weights):
        raise EngineError(f"the experts of {module} must be quantized alike")
    return ops.stack(weights)


def _unused(name: str, source: WeightSource) -> Tensor:
    take_unused(source.checkpoint, name)
    return torch.empty(0)


def _tensors_of(value: Tensor | Matrix) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else value.tensors


class _Inventory(msgspec.Struct):
    """What one rank has loaded. Each tensor has its shape, allowed dtypes and digest."""

    tensors: dict[str, tuple[tuple[int, ...], list[str], bytes | None]]
    weights: list[list[str]]
    modules: dict[str, tuple[int, int]]


class WeightLoader:
    """A model reads all its weights through this, which remembers how each was made."""

    def __init__(
        self, ops: Ops, checkpoint: Checkpoint, quantizer: Quantizer, shard: Shard = UNSHARDED
    ) -> None:
        self.ops, self.checkpoint, self.quantizer, self.shard = ops, checkpoint, quantizer, shard
        self.weights: list[LoadedWeight] = []
        self.lora_targets: list[LoRATarget] = []
        self._remote_modules: dict[str, tuple[int, int]] = {}
        self.tied: dict[str, str] = {}
        """Maps a tied tensor, which a checkpoint may repeat, to its original."""

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of each module that an adapter may target, on any rank."""
        return self._remote_modules | {
            module: (outputs, linear.input_range.total)
            for linear in self.lora_targets
            for module, outputs in linear.output_sizes.items()
        }

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for weight in self.weights for tensor in weight.tensors]

    def on(self, ops: Ops) -> "WeightLoader":
        """A loader for a part of the model on other kernels. Its weights are recorded here too."""
        other = copy.copy(self)
        other.ops = ops
        return other

    def sharded(self, shard: Shard) -> "WeightLoader":
        """Likewise, for a part of the model that is split in another way."""
        other = copy.copy(self)
        other.shard = shard
        return other

    def load(self, make: Callable[[WeightSource], Loaded]) -> Loaded:
        """`make` must read only from the source that it is given, and keep none of it."""
        with self.checkpoint.record_names() as names:
            value = make(WeightSource(self.checkpoint, self.quantizer))
        self.weights.append(LoadedWeight(value, names, make, self.ops.device))
        return value

    def finish(self) -> None:
        """Call this when the model has taken its tensors, and before the checkpoint finishes."""
        modules = self.shard.all_gather_object(list(self.quantizer.modules), list[str])
        self.quantizer.check_plan(chain(*modules))
        for name in self.quantizer.unused_tensors(self.checkpoint):
            self.load(partial(_unused, name))  # so that an update may bring it too
        if self.shard.world_size > 1:
            self._merge_ranks()
        self.shard.check_experts()

    def _merge_ranks(self) -> None:
        """Learn what other ranks loaded, so that all compute one digest and refuse alike."""
        checkpoint, digests = self.checkpoint, self.checkpoint.digests()
        tensors = {
            name: (shape, [str(kind).removeprefix("torch.") for kind in dtypes], digests.get(name))
            for name, (shape, dtypes) in checkpoint.taken.items()
        }
        own = _Inventory(tensors, [weight.names for weight in self.weights], self.modules)
        known, empty = set(map(tuple, own.weights)), torch.empty(0)
        for other in self.shard.all_gather_object(own, _Inventory):
            for name, (shape, dtypes, digest) in other.tensors.items():
                checkpoint.adopt(name, shape, [getattr(torch, kind) for kind in dtypes], digest)
            remote = [names for names in other.weights if tuple(names) not in known]
            self.weights += [LoadedWeight(empty, names, lambda _: empty) for names in remote]
            known.update(map(tuple, remote))
            self._remote_modules |= other.modules

    def matrix(self, module: str, outputs: int, inputs: int, rows: Rows = None) -> Matrix:
        return self.load(lambda s: self.ops.pack(s.joined({module: outputs}, inputs, rows)))

    def unquantized_matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        """For a small, sensitive weight such as a router's."""
        name = f"{module}.weight"
        return self.load(lambda s: self.ops.pack(s.checkpoint.take(name, outputs, inputs)))

    def vector(self, name: str, size: int, offset: float = 0.0, rows: Rows = None) -> Tensor:
        def read(source: WeightSource) -> Tensor:
            vector = source.checkpoint.take(name, size)[slice(None) if rows is None else rows]
            return vector.to(self.ops.device, torch.float32) + offset

        return self.load(read)
