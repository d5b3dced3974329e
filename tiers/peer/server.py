"""Sends pages to the replicas that ask for them."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Container
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tiers.host.tier import HostTier
from tiers.pages import PeerStats
from tiers.peer import wire
from tiers.peer.nixl_agent import NixlAgent
from tiers.peer.wire import Offer, PageRequest

Load = Callable[[list[bytes]], Awaitable[list[int]]]
"""Copies the leading pages of these keys to the host, and returns their slots, held."""

LoadEarly = Callable[[list[bytes], int], Awaitable[tuple[list[int], int]]]
"""The same for the bytes that a step has computed past an offset. Also returns where they end."""


class PeerServer:
    """Serves pages from the host, or else the device, or else a step or the storage back ends."""

    def __init__(
        self,
        host: HostTier,
        from_device: Load,
        from_storage: Load,
        stats: PeerStats,
        from_step: LoadEarly | None = None,
        nixl: NixlAgent | None = None,
    ) -> None:
        self.pauses = 0
        """While this is above 0, every request is answered with no pages."""
        self._host, self._stats, self._nixl = host, stats, nixl
        self._from_device, self._from_storage = from_device, from_storage
        self._from_step = from_step
        self._threads = ThreadPoolExecutor(wire.MAX_TRANSFERS, "kvtier-peer-server")
        self._transfers = asyncio.Semaphore(wire.MAX_TRANSFERS)
        self._waiting: dict[asyncio.Event, bytes] = {}

    async def serve(self, path: str) -> None:
        # asyncio's own servers wrap a connection in a transport, which would copy every page on
        # the event loop. A bare socket can be handed to a thread.
        Path(path).unlink(missing_ok=True)  # left by a core that crashed
        with socket.create_server(path, family=socket.AF_UNIX, backlog=1024) as listener:
            listener.setblocking(False)
            async with asyncio.TaskGroup() as answers:
                while True:
                    try:
                        link, _ = await asyncio.get_running_loop().sock_accept(listener)
                        answers.create_task(self._answer(link))
                    except OSError:  # out of descriptors, for now
                        await asyncio.sleep(wire.WAIT)

    def notify(self, keys: Container[bytes]) -> None:
        """Wake the requests that wait for one of these pages, or for more of its layers."""
        for changed, key in self._waiting.items():
            if key in keys:
                changed.set()

    async def _answer(self, link: socket.socket) -> None:
        changed = asyncio.Event()
        with link, contextlib.suppress(OSError, ValueError):  # the client counts the fault
            async with asyncio.timeout(wire.DEADLINE):
                request = await wire.read_frame(link, PageRequest)
            self._waiting[changed] = request.keys[0]
            try:
                if not await self._send(link, request, even_if_empty=not request.wait):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(wire.WAIT):  # `wait_for` can lose a cancellation
                            await changed.wait()
                    await self._send(link, request, even_if_empty=True)
            finally:
                del self._waiting[changed]

    async def _send(self, link: socket.socket, request: PageRequest, even_if_empty: bool) -> bool:
        async with self._transfers:
            slots, end = await self._load(request)
            if not (slots or even_if_empty):
                return False
            try:
                await self._offer(link, request, slots, end)
            finally:
                self._host.pool.release(slots)
        return True

    async def _load(self, request: PageRequest) -> tuple[list[int], int]:
        """Held slots, and the offset up to which they are filled."""
        keys, slots = request.keys[: wire.max_pages(self._host.window)], []
        if not self.pauses:
            slots = self._host.pool.hold_prefix(keys) or await self._from_device(keys)
        if not (slots or self.pauses):
            if not request.wait:
                slots = await self._from_storage(keys)
            elif self._from_step:
                return await self._from_step(request.keys[: request.max_early], request.start)
        return slots, self._host.page_bytes

    async def _offer(
        self, link: socket.socket, request: PageRequest, slots: list[int], end: int
    ) -> None:
        offer, views = Offer(len(slots), end), list(map(self._host.arena.view, slots))
        if slots and end == self._host.page_bytes:
            pages = list(zip(request.keys, views, strict=False))
            loop = asyncio.get_running_loop()
            offer.trailers = await loop.run_in_executor(self._threads, wire.trailers_of, pages)
        buffers = [view[request.start : end] for view in views]
        if slots and request.nixl and self._nixl:
            offer.lease = self._nixl.lease(buffers)
            with contextlib.suppress(OSError):  # the lease then ends at its deadline
                await wire.transfer(self._threads, wire.send, link, [memoryview(offer.frame())])
            await self._nixl.wait_until_read(offer.lease)
        else:
            buffers.insert(0, memoryview(offer.frame()))
            await wire.transfer(self._threads, wire.send, link, buffers)
        self._stats.lent_pages += len(offer.trailers)
