"""The embeddings at an image's end, kept on disk beside the pages.

An image's last tokens share a page with the text that follows, so a new question computes them
again. Without these few rows, that would take the whole tower after every restart.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor

from engine.config import EngineConfig, disk_cache_folder, read_cipher
from tiers.backoff import Backoff
from tiers.disk.backend import DEADLINE
from tiers.disk.store import DiskStore
from tiers.keys import tenant_digest
from tiers.pages import PageRef

T = TypeVar("T")

_MAX_PENDING = 64


class EncoderCache:
    """Its entries live in the disk tier, and count against its size. Any error is a miss."""

    def __init__(self, settings: EngineConfig) -> None:
        self._cache_dir = disk_cache_folder(settings.disk_cache_dir)
        self._cipher, self._model = read_cipher(settings.cache_key_file), settings.model
        self._store: DiskStore | None = None
        self._health = Backoff("Keeping image embeddings in the disk cache")
        self._thread = ThreadPoolExecutor(1, "kvtier-tails")
        self._writes: list[Future[object]] = []

    def read(self, key: bytes, rows: int, width: int) -> Tensor | None:
        if not self._health.may_try:
            return None
        tail = torch.empty(rows, width, dtype=torch.float32)
        try:
            found = self._start(lambda store: _read(store, key, _bytes_of(tail))).result(DEADLINE)
        except TimeoutError as error:
            self._health.failed(error)
            return None
        return tail if found else None

    def write(self, key: bytes, tail: Tensor, cache_salt: str | None) -> None:
        """Write in the background. If the entry exists, this only delays its eviction."""
        self._writes = [write for write in self._writes if not write.done()]
        if self._health.may_try and len(self._writes) < _MAX_PENDING:
            page = PageRef(key, disk_score=time.time(), tenant=tenant_digest(cache_salt))
            pages = {page: _bytes_of(tail.to(torch.float32, copy=True))}
            self._writes.append(self._start(lambda store: store.save(pages)))

    def flush(self) -> None:
        wait(self._writes)

    def cancel_writes(self) -> None:
        wait([write for write in self._writes if not write.cancel()], DEADLINE)
        self._writes.clear()

    def _start(self, use: Callable[[DiskStore], T]) -> Future[T | None]:
        return self._thread.submit(self._attempt, use)

    def _attempt(self, use: Callable[[DiskStore], T]) -> T | None:
        try:
            if self._store is None or self._store.folder.was_replaced():
                self._store = DiskStore(self._cache_dir, cipher=self._cipher, model=self._model)
            result = use(self._store)
        except Exception as error:
            self._store = None
            self._health.failed(error)
            return None
        self._health.succeeded()
        return result


def _read(store: DiskStore, key: bytes, into: memoryview) -> bool:
    _, miss = store.reader.read([(key, into)])
    if miss == "damaged":
        store.drop([key])
    return miss is None


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data
