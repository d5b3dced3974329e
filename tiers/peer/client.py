"""Reads pages from other replicas into the host arena, with a deadline."""

import asyncio
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import msgspec

from tiers.backend import Loaded
from tiers.backoff import Backoff
from tiers.host.tier import HostTier
from tiers.pages import PageRef, PeerStats
from tiers.peer import wire
from tiers.peer.nixl_agent import NixlAgent
from tiers.peer.wire import Offer

_EARLY_SHARE = 4  # pages that have come in part may hold one in so many of the host's slots


@dataclass
class Incomplete:
    """The held slots of one fetch's next pages, which have their bytes before `end`."""

    slots: list[int] = field(default_factory=list)
    end: int = 0


class PeerClient:
    """Each replica has a socket in `folder`. With `relayed`, one socket there leads to them all."""

    def __init__(
        self,
        host: HostTier,
        folder: str | None,
        relayed: bool,
        stats: PeerStats,
        nixl: NixlAgent | None = None,
    ) -> None:
        self._host, self._stats, self._nixl = host, stats, nixl
        self._folder, self._relayed = folder, relayed
        self._backoffs: dict[int, Backoff] = {}
        self._threads = ThreadPoolExecutor(wire.MAX_TRANSFERS, "kvtier-peer-client")
        self._transfers = asyncio.Semaphore(wire.MAX_TRANSFERS)
        self._early_room = host.pool.size // _EARLY_SHARE

    async def get(
        self, replica: int, pages: Sequence[PageRef], wait: bool, incomplete: Incomplete
    ) -> Loaded:
        """With `wait`, it may only add layers to `incomplete`, which the caller must `drop`."""
        backoff = self._backoffs.setdefault(replica, Backoff(f"Fetching from replica {replica}"))
        if not backoff.may_try:
            return Loaded([], "unavailable")
        if incomplete.slots:
            pages = pages[: (max_early := len(incomplete.slots))]
        else:
            max_early = min(self._early_room, self._host.pool.available) * wait
            pages = pages[: max(max_early, wire.max_pages(self._host.window))]
        keys, start = [page.key for page in pages], incomplete.end
        request = wire.PageRequest(replica, keys, wait, start, max_early, bool(self._nixl))
        path = wire.socket_path(self._folder, wire.RELAY if self._relayed else replica)
        try:
            with socket.socket(socket.AF_UNIX) as link:
                link.setblocking(False)
                async with asyncio.timeout(wire.WAIT + wire.DEADLINE):
                    link.connect(path)  # a Unix socket connects or fails at once
                    await asyncio.get_running_loop().sock_sendall(link, request.frame())
                    offer = await wire.read_frame(link, Offer)
                loaded = Loaded([])
                async with self._transfers:
                    if offer.trailers:
                        loaded = await self._complete(link, offer, pages, incomplete)
                    elif offer.count:
                        await self._add_layers(link, offer, incomplete)
        except (OSError, msgspec.DecodeError) as error:
            self._stats.faults += 1
            backoff.failed(error)
            return Loaded([], "unavailable")
        backoff.succeeded()
        return loaded

    def drop(self, incomplete: Incomplete, keep: int = 0) -> None:
        self._host.pool.release(self._take(incomplete, slice(keep, None)))

    def _take(self, incomplete: Incomplete, which: slice) -> list[int]:
        slots = incomplete.slots[which]
        del incomplete.slots[which]
        self._early_room += len(slots)
        if not incomplete.slots:
            incomplete.end = 0
        return slots

    async def _add_layers(self, link: socket.socket, offer: Offer, incomplete: Incomplete) -> None:
        if not incomplete.slots:
            incomplete.slots = self._host.allocate_up_to(min(offer.count, self._early_room))
            self._early_room -= len(incomplete.slots)
        self.drop(incomplete, keep=offer.count)
        await self._receive(link, offer, incomplete.slots, incomplete.end)
        incomplete.end = offer.end if incomplete.slots else 0

    async def _complete(
        self, link: socket.socket, offer: Offer, pages: Sequence[PageRef], incomplete: Incomplete
    ) -> Loaded:
        """The peer makes trailers only of pages that it has published, after their step."""
        start, num_valid = incomplete.end, 0
        count = min(offer.count, wire.max_pages(self._host.window))
        slots = self._take(incomplete, slice(count)) or self._host.allocate_up_to(count)
        try:
            await self._receive(link, offer, slots, start)
            trailers = await asyncio.get_running_loop().run_in_executor(
                self._threads, wire.trailers_of, self._host.buffers(pages, slots)
            )
            num_valid = sum(takewhile(bool, map(eq, trailers, offer.trailers)))
        finally:
            self._host.pool.release(slots[num_valid:])
        self._host.publish(pages, slots[:num_valid])
        self._stats.loaded_pages += num_valid
        self._stats.layered_pages += num_valid if start else 0
        if num_valid < len(slots):
            self._stats.damaged_pages += 1
            return Loaded(slots[:num_valid], "damaged")
        return Loaded(slots, None if slots else "unavailable")

    async def _receive(
        self, link: socket.socket, offer: Offer, slots: list[int], start: int
    ) -> None:
        buffers = [self._host.arena.view(slot)[start : offer.end] for slot in slots]
        if not (offer.lease and self._nixl):
            await wire.transfer(self._threads, wire.receive, link, buffers)
            return
        # A read that is past its deadline may yet write to the slots, so it holds them itself.
        self._host.pool.hold(held := list(slots))
        reading = asyncio.create_task(self._nixl.read(offer.lease, buffers))
        reading.add_done_callback(lambda _: self._host.pool.release(held))
        reading.add_done_callback(lambda _: reading.cancelled() or reading.exception())  # as seen
        async with asyncio.timeout(wire.DEADLINE):
            await asyncio.shield(reading)
