"""Moves pages between the device, host memory and the storage back ends."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import NamedTuple

from tiers.backend import Loaded, ReadableBackend, StorageBackend
from tiers.host.layered import Arrival
from tiers.host.tier import HostTier
from tiers.host.transfers import Pairs, Piece, Transfers
from tiers.pages import MissReason, PageRef, Placement, Tier
from tiers.policy.restore import RestorePolicy, Split
from tiers.read_ahead import read_windows

_WINDOWS_IN_FLIGHT = 3


class LayeredUpload(NamedTuple):
    arrival: Arrival
    task: asyncio.Task[None]


class FetchResult(NamedTuple):
    """The tier that each leading page came from, and why the next page did not come."""

    tiers: list[Tier | None]
    miss: MissReason | None
    loaded_at: dict[str, float]
    """The time of day at which each tier had given its last page."""
    peer: int | None = None
    upload: LayeredUpload | None = None
    """The copy of the leading pages, if it goes by layers. The caller must await its task."""
    split: Split | None = None


@dataclass
class _Search:
    """How one call looks for its pages, and the split that it has ended at."""

    policy: RestorePolicy
    in_flight: int
    backends: Sequence[ReadableBackend]
    skips_host: bool = False
    split: Split | None = None


class TierManager:
    """Every page passes through the host tier. `backends` are tried in order."""

    def __init__(
        self, host: HostTier, transfers: Transfers, backends: Sequence[StorageBackend]
    ) -> None:
        self.pages_to_device = self.pages_to_host = 0
        self.host, self.backends = host, backends
        self._pool = host.pool
        self._transfers = transfers
        self._prefetch_lock = asyncio.Lock()  # leaves running requests a share of the disk
        self._store_lock = asyncio.Lock()
        self._prefetched: dict[int, tuple[bytes, Tier]] = {}  # by host slot
        self._prefetches: dict[int, asyncio.Lock] = {}  # by request; held during each read
        self._clears_in_progress = 0

    async def fetch(
        self,
        pages: Sequence[PageRef],
        compute_seconds_per_page: float = 0.0,
        source: ReadableBackend | None = None,
        *,
        by_layers: bool = False,
        may_split: bool = False,
    ) -> FetchResult:
        """Copy `pages` to the device, up to the first that is missing. `source` replaces the tiers.

        With `by_layers`, it may return while the later layers of the leading pages are still being
        copied. With `may_split`, it may end at a run that is best loaded with `fetch_back`.
        """
        policy = RestorePolicy(compute_seconds_per_page, may_split)
        if source:  # a peer may wait for pages that it is computing, so it is not read ahead
            return await self._fetch(pages, _Search(policy, 1, [source], skips_host=True))
        search = _Search(policy, _WINDOWS_IN_FLIGHT, self.backends)
        return await self._fetch(pages, search, by_layers)

    async def fetch_back(self, pages: Sequence[PageRef], tier: Tier) -> FetchResult:
        """Fetch some pages of a `Split`, whose `tier` this is."""
        backends = list(dropwhile(lambda backend: backend.name != tier, self.backends))
        return await self._fetch(pages, _Search(RestorePolicy(), 1, backends))

    async def find_last(self, pages: Sequence[PageRef]) -> int:
        """The position after the last of `pages` that any tier has, or 0."""
        ends = range(len(pages), 0, -1)
        found = next((end for end in ends if self._pool.find(pages[end - 1].key) is not None), 0)
        for backend in self.backends:
            found += await backend.find_last(pages[found:])
        return found

    async def prefetch(
        self, request_id: int, pages: Sequence[PageRef], compute_seconds_per_page: float
    ) -> None:
        """Read a queued request's pages into the host tier, after those of earlier calls."""
        reading = self._prefetches[request_id] = asyncio.Lock()

        def is_wanted() -> bool:
            return self._prefetches.get(request_id) is reading

        search = _Search(RestorePolicy(compute_seconds_per_page), 1, self.backends)
        async with self._prefetch_lock, aclosing(self._load(pages, search)) as windows:
            while is_wanted() and pages and self._outscores_host(pages[0]):
                async with reading:
                    if not (window := await anext(windows, None)):
                        break
                origins, (slots, _) = window
                for slot, page, tier in zip(slots, pages, origins, strict=False):
                    self._prefetched[slot] = page.key, tier
                self._pool.release(slots)
                pages = pages[len(slots) :]
        if is_wanted():
            del self._prefetches[request_id]

    async def end_prefetch(self, request_id: int) -> None:
        """Waits for the window that it is reading, so that a fetch does not read that again."""
        if reading := self._prefetches.pop(request_id, None):
            await reading.acquire()

    def cancel_prefetches(self) -> None:
        """A prefetch in progress ends after the window that it is reading."""
        self._prefetches.clear()

    async def read(self, pages: Sequence[PageRef]) -> Loaded:
        """Read one window into the host tier, from the first back end that has its first page."""
        search = _Search(RestorePolicy(), 1, self.backends)
        async with aclosing(self._read(pages[: self.host.window], search)) as windows:
            return (await anext(windows))[1]

    async def store(self, pages: Sequence[PageRef]) -> None:
        """Write new pages through. This waits for the copy to the host, never for a back end."""
        # On its way to a back end, a page borrows a slot even if the host would not keep it.
        has_slot = (lambda _: self._pool.available > 0) if self.backends else self._outscores_host
        await self._write_through(pages, has_slot, [backend.put for backend in self.backends])

    async def touch(self, pages: Sequence[PageRef]) -> None:
        """Raise the scores of pages that were hit. A tier that has lost one gets it again."""
        touches = [backend.touch for backend in self.backends]
        await self._write_through(pages, self._outscores_host, touches)

    async def copy_to_host(
        self, device_pages: Sequence[Placement], span: range | None = None
    ) -> list[int]:
        """Copy as many pages as fit to host slots, which are held and not published.

        With `span`, only those bytes of each are copied.
        """
        slots, transfers = self.host.allocate_up_to(len(device_pages)), self._transfers
        if span:
            whole = Piece(0, 0, 0, self.host.page_bytes)
            transfers = replace(transfers, pieces=_within(span, transfers.pieces or [whole]))
        await transfers.to_host(list(zip(device_pages, slots, strict=False)))
        return slots

    async def clear(self, tenant: bytes | None = None) -> bool:
        """Returns whether every tier could be emptied. No fetch or store may be in progress."""
        self._pool.clear(tenant)
        self._clears_in_progress += 1
        try:
            return all([await backend.clear(tenant) for backend in self.backends])
        finally:
            self._clears_in_progress -= 1

    def _outscores_host(self, page: PageRef) -> bool:
        return self._pool.has_room_for(page.host_score, page.hint)

    def _origin(self, page: PageRef, slot: int) -> Tier:
        """A page that was prefetched, or is only passing through, is not the host's hit."""
        if (prefetched := self._prefetched.pop(slot, None)) and prefetched[0] == page.key:
            return prefetched[1]
        return "host" if self.host.caching or not self.backends else self.backends[0].name

    async def _write_through(
        self,
        pages: Sequence[PageRef],
        has_slot: Callable[[PageRef], bool],
        writes: Sequence[Callable[[Sequence[PageRef]], None]],
    ) -> None:
        if not (self.host.caching or writes):  # the arena only serves peers
            return
        async with self._store_lock:
            missing: list[PageRef] = []
            for page in pages:
                if self._pool.find(page.key) is not None:
                    self._pool.touch(page.key, page.host_score, page.hint)
                elif page.device_page != -1:
                    missing.append(page)
            taken = [(page, self._pool.allocate(1)[0]) for page in missing if has_slot(page)]
            missing, slots = [page for page, _ in taken], sorted(slot for _, slot in taken)
            await self._transfers.to_host(_pairs(missing, slots))
            self.pages_to_host += len(slots)
            self.host.publish(missing, slots)
            for write in writes:
                write(pages)
            self._pool.release(slots)

    async def _fetch(
        self, pages: Sequence[PageRef], search: _Search, by_layers: bool = False
    ) -> FetchResult:
        """Each window is copied while the next ones are being read."""
        tiers, miss, loaded_at = list[Tier | None](), None, dict[str, float]()
        layered: LayeredUpload | None = None
        async with asyncio.TaskGroup() as uploads:
            async for origins, (slots, miss) in self._load(pages, search):  # noqa: B007
                if not slots:
                    continue
                pairs = _pairs(pages[len(tiers) :], slots)
                if by_layers and not tiers and (arrival := self._transfers.plan_layers(pairs)):
                    upload = asyncio.create_task(self._upload(pairs, arrival))
                    layered = LayeredUpload(arrival, upload)
                else:
                    upload = uploads.create_task(self._upload(pairs))
                tiers += origins
                loaded_at |= dict.fromkeys(origins, time.time())
                if self._pool.available < self.host.window and len(tiers) < len(pages):
                    await upload
        if layered:
            await layered.arrival.usable.wait()
        if tiers:  # the last tier's time includes the copies that were still under way
            loaded_at[str(tiers[-1])] = time.time()
        return FetchResult(tiers, miss, loaded_at, upload=layered, split=search.split)

    async def _load(
        self, pages: Sequence[PageRef], search: _Search
    ) -> AsyncGenerator[tuple[list[Tier], Loaded], None]:
        """The leading pages in host slots, a window at a time, with the tier of each."""
        while pages:
            if not search.skips_host and (slots := self._pool.hold_prefix(p.key for p in pages)):
                yield list(map(self._origin, pages, slots)), Loaded(slots)
                pages = pages[len(slots) :]
                continue
            async with aclosing(self._read(pages, search)) as windows:
                async for tier, loaded in windows:
                    yield [tier] * len(loaded.slots), loaded
                    pages = pages[len(loaded.slots) :]
            if loaded.miss or not loaded.slots:
                return

    async def _read(
        self, pages: Sequence[PageRef], search: _Search
    ) -> AsyncGenerator[tuple[Tier, Loaded], None]:
        """Windows from the first back end that has the first page, or else one that is empty."""
        miss: MissReason | None = None
        policy, is_clearing = search.policy, self._clears_in_progress and not search.skips_host
        for index, backend in enumerate(() if is_clearing else search.backends):
            count, seconds = await backend.contains(pages), backend.seconds_per_page()
            if count and policy.splits(seconds, count):
                count += await _count_stored(pages[count:], search.backends[index + 1 :], policy)
                share = policy.load_share(seconds)
                search.split, miss = Split(count, backend.name, share, self.host.window), None
                break
            if count is None or policy.recomputes(seconds, count):
                miss = miss or ("unavailable" if count is None else "cheaper_to_recompute")
                continue
            run = pages[: policy.num_to_load(seconds, count, self.host.window)]
            done, windows = 0, read_windows(backend, self.host, run, search.in_flight)
            async with aclosing(windows):
                async for loaded in windows:
                    done += len(loaded.slots)
                    miss = miss or loaded.miss
                    if loaded.miss == "damaged":
                        self._discard(backend, pages[done:])
                    if done:
                        yield backend.name, loaded
            if done:
                return
        yield "host", Loaded([], miss)

    def _discard(self, source: ReadableBackend, pages: Sequence[PageRef]) -> None:
        """The pages after a damaged one may be damaged too, and are about to be recomputed."""
        for backend in self.backends:
            if backend is source:
                backend.discard(page.key for page in pages)

    async def _upload(self, pairs: Pairs, arrival: Arrival | None = None) -> None:
        if arrival:
            await self._transfers.to_device_by_layers(pairs, arrival)
        else:
            await self._transfers.to_device(pairs)
        self.pages_to_device += len(pairs)
        self._pool.release(slot for _, slot in pairs)


async def _count_stored(
    pages: Sequence[PageRef], backends: Sequence[ReadableBackend], policy: RestorePolicy
) -> int:
    """How far these back ends continue a split run, leaving out any that is too slow."""
    total = 0
    for backend in backends:
        if rest := pages[total:]:
            count, seconds = await backend.contains(rest) or 0, backend.seconds_per_page()
            if policy.splits(seconds, count) or not policy.recomputes(seconds, count):
                total += count
    return total


def _within(span: range, pieces: list[Piece]) -> list[Piece]:
    """What these pieces have of some bytes of a whole page."""
    cut = []
    for part, on_device, on_host, size in pieces:
        start, end = max(on_host, span.start), min(on_host + size, span.stop)
        if start < end:
            cut.append(Piece(part, on_device + start - on_host, start, end - start))
    return cut


def _pairs(pages: Sequence[PageRef], slots: list[int]) -> Pairs:
    return [(page.device_page, slot) for page, slot in zip(pages, slots, strict=False)]
