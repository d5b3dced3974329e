"""The prefix cache of a draft model or head: its device pages, and its own tiers below them.

Its keys have a root of their own, so the served model's hits never depend on these pages.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from engine.protocol.page_hashes import PageHashes
from engine.worker.spec_decode.proposer import DraftContext
from tiers.manager import TierManager
from tiers.pages import PageRef
from tiers.pool import PagePool

T = TypeVar("T")


class DraftCache:
    """A page is named by its request and its index among that request's pages."""

    def __init__(self, page_count: int, page_size: int) -> None:
        self.pool, self._page_size = PagePool(page_count), page_size
        self.root: Callable[[], bytes] = bytes
        self.tiers: TierManager | None = None
        self.last_step: Future[float] | None = None
        """The drafter's latest step. A transfer waits for it, as it may use the same pages."""
        self._hashes = WeakKeyDictionary[DraftContext, PageHashes]()
        self._transfers: set[asyncio.Task[Any]] = set()
        self._device_clears = asyncio.Semaphore(0)
        self._num_clearing = 0

    def find(self, seq: DraftContext, index: int) -> int | None:
        """Hold the page, if it is on the device."""
        key = self._key(seq, index)
        if (page := self.pool.find(key)) is not None:
            self.pool.hold([page])
            self.pool.touch(key, _score(index))
        return page

    async def load(self, seq: DraftContext, indices: Sequence[int]) -> list[int]:
        """Hold these pages on the device, up to the first that no tier has."""
        pages = {index: self.find(seq, index) for index in indices}
        missing = [index for index, page in pages.items() if page is None][: self.pool.available]
        if missing and (tiers := self._usable_tiers()):
            empty = self.pool.allocate(len(missing))
            refs = [self._ref(seq, *each) for each in zip(missing, empty, strict=True)]
            await self._after_last_step()
            count = len((await tiers.fetch(refs)).tiers)
            self.pool.release(empty[count:])
            pages |= dict(zip(missing, empty[:count], strict=False))
        held = {index: page for index, page in pages.items() if page is not None}
        leading = {index: held.pop(index) for index in takewhile(held.__contains__, indices)}
        self.publish(seq, dict(sorted(leading.items())), are_hits=True)
        self.pool.release(held.values())
        return list(leading.values())

    def publish(self, seq: DraftContext, pages: dict[int, int], are_hits: bool = False) -> None:
        """Cache held pages, by index, and write them through. Their step must have been queued."""
        if not (pages and seq.cacheable):
            return
        refs = [self._ref(seq, *each) for each in pages.items()]
        for ref, page in zip(refs, pages.values(), strict=True):
            self.pool.publish(page, ref.key, ref.host_score, None, ref.tenant, ref.parent)
        if tiers := self._usable_tiers():
            self.pool.hold(pages.values())
            write = tiers.touch if are_hits else tiers.store
            self.start(self._write(write, refs, list(pages.values())))

    def start(self, transfer: Coroutine[None, None, T]) -> asyncio.Task[T]:
        """Run work that uses the pages in the background, where `drain` can wait for it."""
        self._transfers.add(task := asyncio.create_task(transfer))
        task.add_done_callback(self._transfers.discard)
        return task

    async def drain(self) -> None:
        while self._transfers:
            await asyncio.wait(self._transfers)

    def clear(self) -> None:
        """Empty the device's pages. The running requests must no longer be `cacheable`."""
        self.pool.clear()
        self._device_clears.release()

    async def clear_tiers(self, tenant: bytes | None) -> bool:
        """It waits for the same clear to reach `clear`, or a request could store pages again."""
        assert self.tiers
        await self._device_clears.acquire()
        self._num_clearing += 1
        try:
            await asyncio.gather(*self._transfers)
            return await self.tiers.clear(tenant)
        finally:
            self._num_clearing -= 1

    async def flush(self) -> None:
        """Wait until every published page has been written."""
        assert self.tiers
        await self.drain()
        await asyncio.gather(*(backend.flush() for backend in self.tiers.backends))

    def _usable_tiers(self) -> TierManager | None:
        return None if self._num_clearing else self.tiers

    async def _write(
        self,
        write: Callable[[list[PageRef]], Coroutine[Any, Any, None]],
        refs: list[PageRef],
        pages: list[int],
    ) -> None:
        await self._after_last_step()
        await write(refs)
        self.pool.release(pages)

    async def _after_last_step(self) -> None:
        if self.last_step:
            await asyncio.wrap_future(self.last_step)

    def _key(self, seq: DraftContext, index: int) -> bytes:
        if seq not in self._hashes:
            self._hashes[seq] = PageHashes(self.root(), seq.core_request, self._page_size)
        return self._hashes[seq].extend(seq.tokens, index + 1)[index]

    def _ref(self, seq: DraftContext, index: int, page: int) -> PageRef:
        key, score = self._key(seq, index), _score(index)
        parent = self._key(seq, index - 1) if index else b""
        return PageRef(key, page, score, score, parent=parent, tenant=self._hashes[seq].tenant)


def _score(index: int) -> float:
    """The eviction priority of a page. Among pages of equal age, a sequence's last goes first."""
    return time.time() - index / 1000
