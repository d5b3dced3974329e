"""Sources of weights. Every tensor must be either taken, in the expected shape, or skipped."""

import hashlib
import math
import os
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import EngineError
from engine.models.files import path_of, read_json
from engine.models.progress import Progress
from engine_kernels.weights import Weight

FLOATS = torch.bfloat16, torch.float16, torch.float32

Dtypes = Collection[torch.dtype]
Shape = tuple[int, ...]

_DERIVED = "rotary_emb.inv_freq"  # old checkpoints store this, but it follows from the config
_HASHERS = min(os.cpu_count() or 1, 8)


class Checkpoint(ABC):
    """If it is `hashed`, each tensor's digest is computed in the background as it is taken."""

    def __init__(self, hashed: bool = True) -> None:
        self.taken: dict[str, tuple[Shape, Dtypes]] = {}
        self.files: dict[str, Path] = {}
        self._skipped: tuple[str, ...] = ()
        self._recorded: list[str] = []
        self._hashed = hashed
        self._hashers = ThreadPoolExecutor(_HASHERS, "kvtier-digest")
        self._digests: dict[str, Future[bytes]] = {}
        self._hashing: deque[Future[bytes]] = deque()
        self._remote: dict[str, bytes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.files

    @abstractmethod
    def _read(self, name: str, shape: Shape) -> Tensor:
        """Only a source that generates its tensors uses `shape`."""

    def shape_of(self, name: str) -> Shape | None:
        """The stored shape, or None if there is no such tensor."""
        return None

    def take(self, name: str, *shape: int, dtypes: Dtypes = FLOATS) -> Tensor:
        return self._accept(name, self._read(name, shape), shape, dtypes)

    def take_weight(self, name: str, outputs: int, inputs: int) -> Weight:
        """A matrix, which stays in blocks if that is how one tensor of the source holds it."""
        return self.take(name, outputs, inputs)

    def _accept(self, name: str, tensor: Tensor, shape: Shape, dtypes: Dtypes = FLOATS) -> Tensor:
        if tensor.shape != shape:
            raise EngineError(
                f"tensor {name!r} is {tuple(tensor.shape)}, but the config needs {shape}"
            )
        if tensor.dtype not in dtypes:
            raise EngineError(f"tensor {name!r} is {tensor.dtype}, which is not supported")
        self._recorded.append(name)
        if name not in self.taken:
            self.taken[name] = shape, dtypes
            self._hash(name, tensor)
        return tensor

    def adopt(self, name: str, shape: Shape, dtypes: Dtypes, digest: bytes | None) -> None:
        """Record a tensor that another rank has taken."""
        self.taken.setdefault(name, (shape, dtypes))
        if digest:
            self._remote[name] = digest

    def skip(self, *prefixes: str) -> None:
        """Allow tensors with these prefixes to go unused."""
        self._skipped += prefixes

    def is_needed(self, name: str) -> bool:
        return not (name.startswith(self._skipped) or name.endswith(_DERIVED))

    @contextmanager
    def record_names(self) -> Iterator[list[str]]:
        """Collect the names of the tensors that are taken inside the block."""
        self._recorded = []
        yield self._recorded
        self._recorded = []

    def finish(self) -> dict[str, bytes]:
        """Refuse unused tensors, and return the digest of each tensor that was taken."""
        self._hashers.shutdown()
        if unused := sorted(filter(self.is_needed, self.files.keys() - self.taken.keys())):
            raise EngineError(f"the model has no use for the checkpoint's tensor {unused[0]!r}")
        return self.digests()

    def digests(self) -> dict[str, bytes]:
        return self._remote | {name: digest.result() for name, digest in self._digests.items()}

    def _hash(self, name: str, tensor: Tensor) -> None:
        if not self._hashed:
            return
        # Waiting for an earlier digest bounds how many tensors are alive at once.
        if len(self._hashing) == _HASHERS:
            self._hashing.popleft().result()
        self._digests[name] = self._hashers.submit(_digest, name, tensor)
        self._hashing.append(self._digests[name])


def _digest(name: str, tensor: Tensor) -> bytes:
    """It enters page keys, so its form must not change."""
    digest = hashlib.sha256(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
    digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def joint_digest(digests: Mapping[str, bytes]) -> str:
    """One digest of all the weights, independent of how they are split into files."""
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()


def loading_bar(total_bytes: int) -> Progress:
    return Progress(
        total=total_bytes,
        desc="Loading weights",
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=0.1,
    )


class Safetensors(Checkpoint):
    """The weights in some folders and files. Of two tensors with one name, the later counts."""

    def __init__(self, *sources: Path, hashed: bool = True) -> None:
        super().__init__(hashed)
        paths = [path for source in sources for path in _weight_files(source)]
        self.files = {name: path for path in paths for name in _open(path).keys()}  # noqa: SIM118
        self._progress = loading_bar(sum(path.stat().st_size for path in paths))

    def shape_of(self, name: str) -> Shape | None:
        return tuple(_open(self.files[name]).get_slice(name).get_shape()) if name in self else None

    def mapped(self) -> dict[str, Tensor]:
        """All tensors at once, unchecked, with each file mapped only once."""
        opened = {path: _open(path) for path in set(self.files.values())}
        return {name: _get(opened[path], path, name) for name, path in self.files.items()}

    def finish(self) -> dict[str, bytes]:
        self._progress.close()
        return super().finish()

    def _read(self, name: str, shape: Shape) -> Tensor:
        if name not in self:
            raise EngineError(f"the checkpoint has no tensor {name!r}")
        return read_tensor(self.files[name], name)

    def _hash(self, name: str, tensor: Tensor) -> None:
        super()._hash(name, tensor)
        self._progress.update(tensor.nbytes)


class InMemory(Checkpoint):
    def __init__(self, tensors: Mapping[str, Tensor], hashed: bool = True) -> None:
        super().__init__(hashed)
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> Shape | None:
        return tuple(self._tensors[name].shape) if name in self else None

    def _read(self, name: str, shape: Shape) -> Tensor:
        return self._tensors[name]


class NoWeights(Checkpoint):
    """Zeros that reserve memory for a weight update. They have no digest, so nothing is served."""

    def __init__(self) -> None:
        super().__init__(hashed=False)

    def _read(self, name: str, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=torch.bfloat16)


class RandomWeights(Checkpoint):
    """The same random weights at every start and in any order, made on the device."""

    def __init__(self, device: torch.device, dtype: torch.dtype, hashed: bool = True) -> None:
        super().__init__(hashed)
        self._generator = torch.Generator(device)
        self._dtype = dtype

    def _read(self, name: str, shape: Shape) -> Tensor:
        self._generator.manual_seed(zlib.crc32(name.encode()))
        if name.endswith(("proj_blocks", "proj_scales")):
            return self._mxfp4(name, shape)
        tensor = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        mean = float(len(shape) == 1 and not name.endswith("bias"))  # 1 for a norm's scales
        spread = 0.1 if len(shape) == 1 else shape[-1] ** -0.5
        return tensor.normal_(mean, spread, generator=self._generator)

    def _mxfp4(self, name: str, shape: Shape) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.uint8, device=self._generator.device)
        if name.endswith("blocks"):
            return tensor.random_(generator=self._generator)
        # Random codes have a spread of about 3, and each scale is for 32 inputs.
        return tensor.fill_(127 - round(math.log2(3 * math.sqrt(32 * shape[-1]))))

    def _hash(self, name: str, tensor: Tensor) -> None:
        # A sample from across the tensor is enough to tell one random stream from another.
        super()._hash(name, tensor.flatten()[:: tensor.numel() // 1021 + 1].contiguous().cpu())


def read_tensor(path: Path, name: str) -> Tensor:
    """The file is mapped only while the tensor lives, so loading does not double the memory."""
    return _get(_open(path), path, name)


def _get(file: safe_open, path: Path, name: str) -> Tensor:
    try:
        return file.get_tensor(name)
    except SafetensorError as error:
        raise EngineError(f"cannot read {path}: {error}") from None


def _weight_files(source: Path) -> list[Path]:
    for path in (source, source / "model.safetensors"):
        if path_of(path).is_file():
            return [path]
    index = source / "model.safetensors.index.json"
    if not path_of(index).is_file():
        raise EngineError(f"{source} has no model.safetensors or {index.name}")
    try:
        shards = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError:
        raise EngineError(f"{index} has no weight_map of tensors to files") from None
    return [source / name for name in sorted(set(shards.values()))]


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise EngineError(f"cannot read {path}: {error}") from None
