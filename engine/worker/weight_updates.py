"""Changing a model's weights in place."""

from collections import ChainMap
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models.checkpoint import InMemory, Safetensors, joint_digest, read_tensor
from engine.models.weight_loader import LoadedWeight, WeightSource
from engine.worker.model_loader import ModelBundle
from tiers.keys import root_key

Compute = Callable[[Callable[[], None]], None]
"""Runs work on the compute stream, and waits for it."""


class WeightUpdater:
    """Tracks the digest and the file of each loaded tensor, and so the model's root key."""

    def __init__(self, bundle: ModelBundle, page_size: int, cache_dir: Path | None) -> None:
        self._loader, self._tower = bundle.loader, bundle.tower
        self._optional_tower = bundle.optional_tower
        self._identity = bundle.identity(page_size)
        checkpoint = self._loader.checkpoint
        self._expected, self._files = checkpoint.taken, dict(checkpoint.files)
        self._digests = checkpoint.finish()
        self.sources: list[Path] | None = None
        """The files of updates that a restart must load, oldest first. None before any update."""
        if cache_dir:  # only stored pages outlive the code that computed them
            self._identity |= bundle.model.identity_of_code(self.root, cache_dir)
        self._set_tower_root()

    @property
    def digest(self) -> str:
        """The digest of all weights, or "" while any tensor is missing."""
        return joint_digest(self._digests) if len(self._digests) == len(self._expected) else ""

    @property
    def root(self) -> bytes:
        """An optional tower's key follows the decoder's, so text has the same pages without it.

        So do the flags that change any tower's output.
        """
        flags = self._tower.placement.identity if self._tower else {}
        if not (self._optional_tower and self.digest):
            root = root_key(self._identity | {"weights": self.digest})
            return root + root_key(flags) if flags else root
        decoder = {n: d for n, d in self._digests.items() if not n.startswith(self._optional_tower)}
        text_root = root_key(self._identity | {"weights": joint_digest(decoder)})
        return text_root + root_key(flags | {"weights": self.digest})

    def invalidate(self) -> None:
        """Count all tensors as missing, so that nothing is served until they are loaded again."""
        self._digests, self._files = {}, {}

    def load(self, paths: list[Path], compute: Compute) -> None:
        checkpoint = Safetensors(*paths)
        self.update(checkpoint.mapped(), checkpoint.files, compute)

    def update(self, tensors: dict[str, Tensor], files: dict[str, Path], compute: Compute) -> None:
        """Replace some or all tensors. `files` gives the file of each one that came from disk."""
        before = self.digest
        try:
            compute(lambda: self._replace(tensors, files))
            older = [path for path in self.sources or () if path not in files.values()]
            self.sources = [*older, *dict.fromkeys(files.values())]
        finally:  # an update that fails half way has changed the weights too
            if self.digest != before or self.sources is not None:
                self.sources = [path for path in self.sources or () if path in self._files.values()]
            self._set_tower_root()

    def _set_tower_root(self) -> None:
        if self._tower:
            self._tower.set_root(self.root)

    def _replace(self, tensors: dict[str, Tensor], files: dict[str, Path]) -> None:
        tensors = self._needed(tensors)
        digests = self._check(tensors)
        weights = [weight for weight in self._loader.weights if tensors.keys() & weight.names]
        if fixed := tensors.keys() - {name for weight in weights for name in weight.names}:
            raise EngineError(f"tensor {min(fixed)!r} cannot be updated while serving")
        others = (self._fused_with(weight, tensors) for weight in weights)
        checkpoint = InMemory(ChainMap(tensors, *others), hashed=False)
        for name in tensors:  # if this stops half way, they stay missing
            self._digests.pop(name, None)
            self._files.pop(name, None)
        for weight in weights:
            weight.reload(WeightSource(checkpoint, self._loader.quantizer))
        self._digests |= digests
        self._files |= {name: files[name] for name in tensors.keys() & files.keys()}

    def _needed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Drop copies of tied weights, and tensors of parts of the model that are not loaded."""
        kept = {}
        for name, tensor in tensors.items():
            if original := self._loader.tied.get(name):
                if original not in tensors or not torch.equal(tensor, tensors[original]):
                    raise EngineError(
                        f"tensor {name!r} is tied, and must come with an equal {original!r}"
                    )
            elif name in self._expected:
                kept[name] = tensor
            elif self._loader.checkpoint.is_needed(name):
                raise EngineError(f"the model has no use for the tensor {name!r}")
        if not kept:
            raise EngineError("the update has no tensors")
        return kept

    def _check(self, tensors: dict[str, Tensor]) -> dict[str, bytes]:
        checkpoint = InMemory(tensors)
        for name in tensors:
            shape, dtypes = self._expected[name]
            if not _is_finite(checkpoint.take(name, *shape, dtypes=dtypes)):
                raise EngineError(f"tensor {name!r} holds NaN or infinity")
        return checkpoint.finish()

    def _fused_with(self, weight: LoadedWeight, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Read again the unchanged tensors that are fused with changed ones."""
        others = {}
        for name in set(weight.names) - given.keys():
            try:
                others[name] = read_tensor(self._files[name], name)
                intact = self._check({name: others[name]})[name] == self._digests[name]
            except (KeyError, EngineError):
                intact = False
            if not intact:
                other = min(given.keys() & weight.names)
                raise EngineError(f"tensor {other!r} is stored with {name!r}: update both")
        return others


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    if tensor.dtype.itemsize == 1:
        return not tensor.isnan().any()
    # A sum is far quicker than a test of each value, and no sound weights overflow a wide one.
    wide = torch.float32 if tensor.dtype == torch.float16 else None
    return bool(tensor.sum(dtype=wide).isfinite())
