"""Reading pages from disk into the host arena, in parallel and with a deadline. Faults end here."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from tiers.backoff import Backoff
from tiers.disk_store import DiskStore
from tiers.disk_writer import DiskWriter
from tiers.host import HostTier
from tiers.page_file import DamagedPage
from tiers.pages import Miss, PageRef

T = TypeVar("T")

DEADLINE = 3.0
"""The seconds that any one lookup or page may take."""

_THREADS = 8
_SPEED_LIFETIME = 30.0  # a disk that was found too slow gets another chance after this


class DiskReader:
    def __init__(self, writer: DiskWriter, host: HostTier) -> None:
        self.read = self.damaged = 0
        self.health = Backoff("Reading the disk cache")
        self._writer = writer
        self._host = host
        self._threads = ThreadPoolExecutor(_THREADS, "kvtier-disk-reader")
        self._seconds_per_page = 0.0
        self._measured_at = 0.0

    @property
    def usable(self) -> bool:
        return self._writer.store is not None and self.health.may_try

    @property
    def seconds_per_page(self) -> float:
        """How long pages have taken of late, or 0 if none has been read."""
        fresh = time.monotonic() < self._measured_at + _SPEED_LIFETIME
        return self._seconds_per_page if fresh else 0.0

    async def count_present(self, pages: Sequence[PageRef]) -> int:
        """How many of `pages` are on disk before the first that is not."""
        keys = [page.key for page in pages]
        return await self._outcome(self._start(lambda store: store.count_present(keys))) or 0

    async def load(self, pages: Sequence[PageRef]) -> list[int | Miss]:
        """Publish pages in the host tier. Gives each one's slot, held, or why there is none."""
        pool, started = self._host.pool, time.monotonic()
        slots = pool.allocate(min(len(pages), pool.available))
        results = await asyncio.gather(*map(self._load_one, pages, slots))
        if loaded := sum(isinstance(result, int) for result in results):
            self.read += loaded
            self.health.succeeded()
            # A few pages say more about latency than about speed.
            weight = min(loaded / 128, 0.5) if self.seconds_per_page else min(loaded / 16, 1)
            latest, usual = (time.monotonic() - started) / loaded, self.seconds_per_page
            self._seconds_per_page = usual + weight * (latest - usual)
            self._measured_at = time.monotonic()
        no_room: Miss = "unavailable"
        return [*results, *[no_room] * (len(pages) - len(slots))]

    async def _load_one(self, page: PageRef, slot: int) -> int | Miss:
        pool, view = self._host.pool, self._host.arena.view(slot)
        reading = self._start(lambda store: _read(store, page.key, view))
        outcome = await self._outcome(reading) or "unavailable"
        if outcome == "read":
            pool.publish(slot, page.key, page.host_rank, page.hint)
            return slot
        if reading.done():
            pool.release([slot])
        else:  # a read past its deadline may still write to the slot
            reading.add_done_callback(lambda _: pool.release([slot]))
        self.damaged += outcome == "damaged"
        return outcome

    def _start(self, use: Callable[[DiskStore], T]) -> asyncio.Future[T]:
        store = self._writer.store
        assert store is not None
        return asyncio.get_running_loop().run_in_executor(self._threads, use, store)

    async def _outcome(self, work: asyncio.Future[T]) -> T | None:
        try:
            async with asyncio.timeout(DEADLINE):
                return await asyncio.shield(work)
        except Exception as error:
            self._writer.distrust(error)
            self.health.failed(error)
            return None


def _read(store: DiskStore, key: bytes, page: memoryview) -> Literal["read"] | Miss:
    try:
        return "read" if store.read(key, page) else "evicted"
    except DamagedPage:
        return "damaged"
