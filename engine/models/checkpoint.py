"""Where weights come from. Every tensor must be taken, once, in the expected shape."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from engine.errors import EngineError
from engine.models.files import read_json

FLOATS = torch.bfloat16, torch.float16, torch.float32

_DERIVED = "rotary_emb.inv_freq"  # old checkpoints store this, but it follows from the config
_HASHERS = min(os.cpu_count() or 1, 8)


class Checkpoint(ABC):
    def __init__(self) -> None:
        self._hashers = ThreadPoolExecutor(_HASHERS, "kvtier-digest")
        self._digests: dict[str, Future[bytes]] = {}

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def take(self, name: str, *shape: int, dtypes: Collection[torch.dtype] = FLOATS) -> Tensor: ...

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """For a tensor that has not been taken, and that may come in several shapes."""
        return None

    def finish(self) -> str:
        """The digest of all the weights' content, however they were split into files."""
        self._hashers.shutdown()
        return hashlib.sha256(
            b"".join(self._digests[n].result() for n in sorted(self._digests))
        ).hexdigest()

    def _note(self, name: str, tensor: Tensor) -> None:
        # Waiting for an earlier digest bounds how many tensors are alive at once.
        if len(self._digests) >= _HASHERS:
            list(self._digests.values())[-_HASHERS].result()
        self._digests[name] = self._hashers.submit(_digest, name, tensor)


def _digest(name: str, tensor: Tensor) -> bytes:
    digest = hashlib.sha256(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


class Safetensors(Checkpoint):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        paths = _weight_files(folder)
        self._files = {name: path for path in paths for name in _open(path).keys()}  # noqa: SIM118
        size = sum(path.stat().st_size for path in paths)
        self._progress = tqdm(
            total=size,
            desc="Loading weights",
            unit="B",
            unit_scale=True,
            unit_divisor=1024,
            delay=0.1,
        )

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(_open(self._files[name]).get_slice(name).get_shape()) if name in self else None

    def take(self, name: str, *shape: int, dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        if name not in self._files:
            raise EngineError(f"the checkpoint has no tensor {name!r}")
        # The file is mapped only while the tensor lives, so loading does not double the memory.
        tensor = _open(self._files.pop(name)).get_tensor(name)
        if tensor.shape != shape:
            raise EngineError(
                f"tensor {name!r} is {tuple(tensor.shape)}, but the config needs {shape}"
            )
        if tensor.dtype not in dtypes:
            raise EngineError(f"tensor {name!r} is {tensor.dtype}, which is not supported")
        self._note(name, tensor)
        self._progress.update(tensor.nbytes)
        return tensor

    def finish(self) -> str:
        self._progress.close()
        if unused := sorted(name for name in self._files if not name.endswith(_DERIVED)):
            raise EngineError(f"the model has no use for the checkpoint's tensor {unused[0]!r}")
        return super().finish()


class RandomWeights(Checkpoint):
    """The same random weights at every start, made on the device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(0)
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int, dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        mean, spread = (1.0, 0.1) if len(shape) == 1 else (0.0, shape[-1] ** -0.5)
        tensor.normal_(mean, spread, generator=self._generator)
        # A sample from across the tensor is enough to tell one random stream from another.
        self._note(name, tensor.flatten()[:: tensor.numel() // 1021 + 1].contiguous().cpu())
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if shards := read_json(folder / "model.safetensors.index.json", required=False).get(
        "weight_map"
    ):
        return [folder / name for name in sorted(set(shards.values()))]
    raise EngineError(f"{folder} has no model.safetensors or model.safetensors.index.json")


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise EngineError(f"cannot read {path}: {error}") from None
