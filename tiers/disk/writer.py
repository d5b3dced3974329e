"""The write half of the disk back end: a queue that one background thread works through."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from tiers.backoff import Backoff
from tiers.cipher import NO_CIPHER, PageCipher
from tiers.disk.cap import opening_lock, read_cap
from tiers.disk.folder import discard_index
from tiers.disk.index import is_index_damage
from tiers.disk.segment import MAX_PAGES, Owner
from tiers.disk.store import DiskStore
from tiers.host.tier import HostTier
from tiers.pages import DiskStats, PageRef, is_erased

T = TypeVar("T")

STUCK_SECONDS = 10.0

_BATCH_BYTES = 32 << 20  # bounds how long another process waits for the index
_MAX_QUEUED = 1 << 16
_OPEN_SECONDS = 2.0


class DiskSettings(NamedTuple):
    folder: Path
    capacity: int
    is_chosen: bool = True
    """Otherwise `capacity` is a default, which neither lowers a cap nor replaces a chosen one."""
    cipher: PageCipher = NO_CIPHER
    model: str = Owner().model
    """What `kvtier cache ls` calls these pages. It is no part of a key."""


class DiskWriter:
    """Opens the `DiskStore` and makes every change to it.

    Queued pages hold at most half of the host's slots. A page beyond that is written only if the
    host still has it when its turn comes, so a slow disk loses pages and delays nothing.
    """

    def __init__(self, settings: DiskSettings, host: HostTier) -> None:
        self.store: DiskStore | None = None
        self.backoff = Backoff(f"Writing to the disk cache in {str(settings.folder)!r}")
        self._settings, self._host = settings, host
        self._stats = DiskStats(settings.capacity)
        self._writes_by_hour: dict[int, int] = {}
        self._thread = ThreadPoolExecutor(1, "kvtier-disk-writer")
        self._queue: dict[bytes, PageRef] = {}
        self._slots: dict[bytes, int] = {}  # those held for queued pages
        self._batch: dict[bytes, int | None] = {}  # the pages being written, and their slots
        self._discarded: set[bytes] = set()
        self._fault: BaseException | None = None  # has the store reopened before the next change
        self._orphan_sweep: Iterator[bool] | None = None
        self._may_migrate = False
        self._worker: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """After a fault or a hang, it is tried again later."""
        opening = asyncio.create_task(self._attempt(lambda store: None))
        await asyncio.wait([opening], timeout=_OPEN_SECONDS)
        opening.add_done_callback(lambda _: self._wake())

    def put(self, pages: Sequence[PageRef]) -> None:
        self._enqueue(pages, max_slots=self._host.pool.size // 2)

    def touch(self, pages: Sequence[PageRef]) -> None:
        # Most are on disk already, so a long hit must leave slots for the pages that are new.
        self._enqueue(pages, max_slots=self._host.pool.size // 4)

    def discard(self, keys: Iterable[bytes]) -> None:
        self._discarded.update(keys)
        self._wake()

    async def flush(self) -> None:
        self._orphan_sweep, self._may_migrate = None, False
        if self._worker:
            await asyncio.wait([self._worker])

    async def clear(self, tenant: bytes | None = None) -> bool:
        self._drop_queue(tenant)
        return await self._attempt(DiskStore.clear, tenant) is not None

    def _enqueue(self, pages: Sequence[PageRef], max_slots: int) -> None:
        max_slots -= sum(slot is not None for slot in self._batch.values())
        for page in pages:
            if not self.backoff.may_try or len(self._queue) >= _MAX_QUEUED:
                self._stats.skipped_pages += 1
                continue
            if earlier := self._queue.get(page.key):
                page = page._replace(
                    disk_score=max(page.disk_score, earlier.disk_score),
                    hint=earlier.hint.merge(page.hint) if earlier.hint else page.hint,
                    fingerprint=page.fingerprint or earlier.fingerprint,
                )
            self._queue[page.key] = page
            if len(self._slots) < max_slots:
                self._hold(page.key)
        self._may_migrate = bool(self.store and self.store.folder.version_1.exists)
        self._wake()

    def _hold(self, key: bytes) -> None:
        if key not in self._slots and (slots := self._host.pool.hold_prefix([key])):
            self._slots[key] = slots[0]

    def _wake(self) -> None:
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self.backoff.may_try:
            if self._discarded:
                keys, self._discarded = self._discarded, set()
                await self._attempt(DiskStore.drop, keys)
            elif self._queue:
                await self._write_batch()
            elif sweep := self._orphan_sweep:
                more = await self._attempt(lambda _, steps: next(steps, False), sweep)
                if not more and self._orphan_sweep is sweep:
                    self._orphan_sweep = None
            elif self._may_migrate:
                await self._migrate()
            else:
                return
        self._stats.skipped_pages += len(self._queue)
        self._drop_queue()

    async def _write_batch(self) -> None:
        host, pages = self._host, {}
        count = min(_BATCH_BYTES // host.page_bytes, host.pool.size // 4, MAX_PAGES)
        for key in list(itertools.islice(self._queue, max(1, count))):
            self._hold(key)
            slot = self._batch[key] = self._slots.pop(key, None)
            pages[self._queue.pop(key)] = None if slot is None else host.arena.view(slot)
        stuck = TimeoutError(f"a write has taken {STUCK_SECONDS} seconds")
        alarm = asyncio.get_running_loop().call_later(STUCK_SECONDS, self.backoff.failed, stuck)
        saved = await self._attempt(DiskStore.save, pages)
        written, skipped, evicted = saved or (0, len(pages), 0)
        alarm.cancel()
        host.pool.release(slot for slot in self._batch.values() if slot is not None)
        self._batch.clear()
        self._stats.stored_pages += written
        self._stats.skipped_pages += skipped
        self._stats.evicted_pages += evicted
        if written:
            self.backoff.succeeded()

    async def _migrate(self) -> None:
        """It rests as long as it works, so that other processes get the lock and reads the disk."""
        started = time.monotonic()
        if await self._attempt(DiskStore.migrate):
            await asyncio.sleep(time.monotonic() - started)
        elif not self._queue:  # a write may make room
            self._may_migrate = False

    def _drop_queue(self, tenant: bytes | None = None) -> None:
        for key in [key for key, page in self._queue.items() if is_erased(page.tenant, tenant)]:
            del self._queue[key]
            self._host.pool.release([self._slots.pop(key)] if key in self._slots else [])

    async def _attempt(self, change: Callable[..., T], *args: object) -> T | None:
        """Call `change(store, *args)` on the writer's thread. None means that it failed."""
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, self._apply, change, *args)
        except Exception as error:
            self._fault = error
            self.backoff.failed(error)
            return None

    def _apply(self, change: Callable[..., T], *args: object) -> T:
        store, stats = self.store, self._stats
        fault, self._fault = self._fault, None
        if fault and is_index_damage(fault):
            discard_index(self._settings.folder)
        if fault or store is None or store.folder.was_replaced():
            store = self._open_store()
        result = change(store, *args)
        stats.cached_pages, stats.used_bytes = store.folder.num_pages, store.folder.volume()
        stats.capacity_bytes = store.capacity
        self._writes_by_hour = store.folder.index.writes_by_hour()
        return result

    def _open_store(self) -> DiskStore:
        """A chosen cap is set once. Another process may change it later."""
        folder, _, is_chosen, cipher, model = self._settings
        capacity = self._stats.capacity_bytes
        with opening_lock(folder):
            store = DiskStore(folder, 0 if is_chosen else capacity, cipher, model)
            if is_chosen and not (self.store and read_cap(store.folder.path)):
                store.resize(capacity)
        if self.store:
            self.store.folder.close()
        self.store, self._orphan_sweep = store, store.folder.remove_orphans()
        self._may_migrate = store.folder.version_1.exists
        return store
