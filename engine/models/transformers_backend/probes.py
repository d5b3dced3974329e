"""Keying a transformers model's pages by what its code computes.

A probe is a sample of the KV that the model writes for fixed tokens. The disk cache's folder keeps
the first probe of each root key, and that root stands for as long as the model gives that probe.
Any other probe enters the key. Probes are compared with a tolerance, which a digest would not have,
so pages survive the rounding of another processor.
"""

import base64
import contextlib
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

_TOLERANCE = 1e-4  # of the largest value in a row
_LAST_UNPROBED = 5, 27
"""Pages that have no recorded probe were computed by transformers of at most this version."""


def probe_identity(
    probe: np.ndarray, root: bytes, cache_dir: Path, is_stock: Callable[[], bool]
) -> dict[str, str]:
    """The fields to add to `root`. Only stock code may claim pages that have no record."""
    path = cache_dir / "probes" / root.hex()
    recorded = _read(path, probe)
    if recorded is None and is_stock():
        _write(path, probe)
        return {}
    if recorded is not None:
        bound = _TOLERANCE * np.abs(recorded).max(axis=1, keepdims=True)
        if (np.abs(probe - recorded) <= bound).all():
            return {}
    return {"probe": hashlib.sha256(probe.tobytes()).hexdigest()}


def is_stock(model: Any) -> bool:
    """Whether its layers are those of a transformers that was neither edited nor patched."""
    installed = distribution("transformers")
    if tuple(map(int, installed.version.split(".")[:2])) > _LAST_UNPROBED:
        return False
    layers = {type(module) for module in model.modules()}
    layers = {layer for layer in layers if layer.__module__.startswith("transformers.")}
    files = {Path(inspect.getfile(layer)) for layer in layers}
    files |= {Path(inspect.getfile(layer.forward)) for layer in layers}
    package, hashes = Path(transformers.__file__).parent, {}
    for listed in installed.files or ():
        hashes[package.parent / listed] = listed.hash and listed.hash.value
    libraries = package.parent, Path(torch.__file__).parents[1], Path(inspect.__file__).parent
    for file in files:
        if file in hashes:
            digest = hashlib.sha256(file.read_bytes()).digest()
            if hashes[file] != base64.urlsafe_b64encode(digest).decode().rstrip("="):
                return False
        elif not any(map(file.is_relative_to, libraries)):  # whose decorators it uses
            return False
    return True


def _read(path: Path, like: np.ndarray) -> np.ndarray | None:
    """A stored probe of another size is from other code. It is read as NaN, and never matches."""
    try:
        values = np.fromfile(path, like.dtype)
    except OSError:
        return None
    return values.reshape(like.shape) if values.size == like.size else np.full_like(like, np.nan)


def _write(path: Path, probe: np.ndarray) -> None:
    """Errors are ignored, since a folder that cannot be written stores no pages either."""
    unfinished = path.with_suffix(f".{threading.get_native_id()}")
    with contextlib.suppress(OSError):
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            file.write(probe.tobytes())
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
