"""The messages behind the peer tier.

When a core's own tiers lack a request's pages, it asks the frontend which replica has them or is
computing them. When another replica wants device pages, it asks the scheduler to hold them.
"""

import asyncio
import importlib.util
import itertools
import os
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.ipc.mailbox import Address
from engine.protocol import messages as m
from tiers.host.arena import Arena
from tiers.manager import FetchResult, TierManager
from tiers.pages import PageRef, PeerStats, Placement
from tiers.peer.backend import PeerBackend
from tiers.peer.client import Incomplete, PeerClient
from tiers.peer.departures import Departures
from tiers.peer.nixl_agent import NixlAgent
from tiers.peer.server import PeerServer
from tiers.peer.wire import max_pages


async def open_nixl(config: EngineConfig, arena: Arena) -> NixlAgent | None:
    """None if pages are to move through sockets.

    Whoever reaches NIXL's port can read the host tier, so by default it opens only on a network
    that was named for it.
    """
    local = config.distributed_executor_backend != "ray"
    has_network = not local and "UCX_NET_DEVICES" in os.environ
    if config.peer_transport == "socket" or (config.peer_transport == "auto" and not has_network):
        return None
    if not importlib.util.find_spec("nixl"):
        if config.peer_transport == "auto":
            return None
        raise EngineError('peer_transport nixl needs NIXL: pip install ".[nixl]" in a clone')
    try:
        return await asyncio.to_thread(NixlAgent, arena, local)
    except Exception as error:  # NIXL's errors have no base class of their own
        raise EngineError(f"NIXL did not start ({error}): set peer_transport to socket") from None


class _Lookup:
    """The frontend's answers to one `PagesMissing`."""

    source: m.PageSource

    def __init__(self, backend: PeerBackend) -> None:
        self.backend = backend
        self.answered, self.final = asyncio.Event(), asyncio.Event()

    def update(self, source: m.PageSource) -> None:
        if not self.final.is_set():
            self.source = source
            self.backend.replica, self.backend.computing = source.replica, source.computing
            self.answered.set()
        if not source.computing:
            self.final.set()


class Peers:
    """`start_transfer` runs work that a `ClearCache` must wait for."""

    def __init__(
        self,
        manager: TierManager,
        replica: m.ReplicaInfo,
        scheduler: Address[m.HoldForPeer | m.Stored],
        frontend: Address[m.PagesMissing],
        start_transfer: Callable[[Coroutine[None, None, Any]], asyncio.Task[Any]],
        departures: Departures | None = None,
        nixl: NixlAgent | None = None,
    ) -> None:
        self.stats = PeerStats()
        self.server = PeerServer(
            manager.host, self._from_device, self._from_storage, self.stats, self._from_step, nixl
        )
        self._client = PeerClient(
            manager.host, replica.sockets, bool(replica.placement), self.stats, nixl
        )
        self._departures = departures or Departures()
        self._departures.on_progress = self.server.notify
        self._manager, self._start_transfer = manager, start_transfer
        self._scheduler, self._frontend = scheduler, frontend
        self._lookups: dict[int, _Lookup] = {}
        self._holds: dict[int, asyncio.Future[list[Placement]]] = {}
        self._hold_ids = itertools.count()

    def on_message(self, message: m.PageSource | m.HeldForPeer) -> None:
        if isinstance(message, m.HeldForPeer):
            self._holds.pop(message.number).set_result(message.pages)
        elif lookup := self._lookups.get(message.request_id):
            lookup.update(message)

    def pause(self) -> None:
        """Stop serving and fetching pages, and wait for nothing more from the frontend."""
        self.server.pauses += 1
        for request_id, lookup in self._lookups.items():
            lookup.update(m.PageSource(request_id))
            lookup.backend.replica = None

    def resume(self) -> None:
        self.server.pauses -= 1

    async def fetch_rest(
        self, request_id: int, pages: Sequence[PageRef], local: FetchResult
    ) -> FetchResult:
        """Continue a fetch from where this core's own tiers ended."""
        rest = pages[len(local.tiers) :]
        if not rest or self.server.pauses:
            return local
        lookup = self._lookups[request_id] = _Lookup(PeerBackend(self._client))
        self._frontend.send(m.PagesMissing(request_id, len(rest)))
        await lookup.answered.wait()
        self.stats.waiting_requests += 1
        fetched, miss, loaded_at, *_ = await self._manager.fetch(rest, source=lookup.backend)
        lookup.backend.close()
        # The final answer says which pages were hits, and which were computed for this request.
        if (count := len(fetched)) == len(rest):
            await lookup.final.wait()
        self.stats.waiting_requests -= 1
        source = self._lookups.pop(request_id).source
        unknown = source.computing or source.replica is None
        hits = 0 if unknown else max(0, min(count, len(rest) - source.computed))
        tiers = local.tiers + fetched[:hits] + [None] * (count - hits)
        return FetchResult(
            tiers,
            miss or (None if count else local.miss) or source.miss,
            local.loaded_at | loaded_at,
            source.replica if count else None,
        )

    async def fetch_from(self, replica: int, pages: Sequence[PageRef]) -> FetchResult:
        backend = PeerBackend(self._client)
        backend.replica = None if self.server.pauses else replica
        return await self._manager.fetch(pages, source=backend)

    async def has(self, replica: int, page: PageRef) -> bool:
        slots, _ = await self._client.get(replica, [page], False, Incomplete())
        self._manager.host.pool.release(slots)
        return bool(slots)

    async def _from_device(self, keys: list[bytes]) -> list[int]:
        hold_id = next(self._hold_ids)
        held = self._holds[hold_id] = asyncio.get_running_loop().create_future()
        self._scheduler.send(m.HoldForPeer(hold_id, keys))
        slots = await self._manager.copy_to_host(pages := await held)
        self._scheduler.send(m.Stored(pages))
        return slots

    async def _from_step(self, keys: list[bytes], start: int) -> tuple[list[int], int]:
        """It may be of many pages, but is no more bytes than any other transfer."""
        async with self._departures.hold(keys, start) as (pages, end):
            host = self._manager.host
            end = min(end, start + max_pages(host.window) * host.page_bytes // max(1, len(pages)))
            return await self._manager.copy_to_host(pages, range(start, end)), end

    async def _from_storage(self, keys: list[bytes]) -> list[int]:
        loaded = await self._start_transfer(self._manager.read(list(map(PageRef, keys))))
        return loaded.slots
