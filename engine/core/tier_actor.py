"""The actor that runs the `TierManager`."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from engine.core.peers import Peers
from engine.ipc.mailbox import Address, Mailbox
from engine.protocol import messages as m
from engine.protocol.stats import Stats
from engine.worker.arriving_pages import Arrivals
from engine.worker.spec_decode.draft_cache import DraftCache
from tiers.manager import LayeredUpload, TierManager
from tiers.pages import MissDiagnosis, PageRef
from tiers.peer.departures import Departures
from tiers.peer.nixl_agent import NixlAgent
from tiers.peer.wire import socket_path


class TierActor:
    """Each transfer is a task of its own, so that a slow one holds up no other.

    Without `arrivals`, a request's pages are all loaded before its first step. A drafter moves
    the pages of its `draft_cache` itself, so they are only cleared and flushed from here.
    """

    def __init__(
        self,
        manager: TierManager | None,
        scheduler: Address[m.FromTiers],
        frontend: Address[m.Query | m.PagesMissing],
        replica: m.ReplicaInfo | None = None,
        arrivals: Arrivals | None = None,
        draft_cache: DraftCache | None = None,
        departures: Departures | None = None,
        nixl: NixlAgent | None = None,
    ) -> None:
        self._arrivals, self._draft_cache = arrivals, draft_cache
        self._manager, self._scheduler, self._frontend = manager, scheduler, frontend
        self._transfers: set[asyncio.Task[Any]] = set()
        self._peers = None
        if manager and replica and replica.sockets:
            self._peers = Peers(
                manager, replica, scheduler, frontend, self._start_transfer, departures, nixl
            )
            self._socket_path = socket_path(replica.sockets, replica.index)

    async def run(self, inbox: Mailbox[m.ToTiers]) -> None:
        """Runs until `Closed`, and then until queued writes have ended."""
        async with asyncio.TaskGroup() as self._tasks:
            if self._peers:
                self._serving = self._tasks.create_task(self._peers.server.serve(self._socket_path))
            while True:
                for message in await inbox.receive():
                    if self._manager:
                        await self._handle(self._manager, message)
                    elif isinstance(message, m.GetStats | m.ClearCache):
                        self._frontend.send(message)
                    if isinstance(message, m.Closed):
                        return

    async def _handle(self, manager: TierManager, message: m.ToTiers) -> None:
        match message:
            case m.Fetch():
                self._start_transfer(self._fetch(manager, message))
            case m.FetchGroup():
                self._start_transfer(self._fetch_group(manager, message))
            case m.FetchBack():
                self._start_transfer(self._fetch_back(manager, message))
            case m.Prefetch(request_id, pages, compute_seconds_per_page):
                self._start_transfer(manager.prefetch(request_id, pages, compute_seconds_per_page))
            case m.CancelPrefetch(request_id):
                self._start_transfer(manager.end_prefetch(request_id))
            case m.Store() | m.Touch():
                self._start_transfer(self._store(manager, message))
            case m.GetStats(stats=Stats() as stats):
                stats.host = manager.host.pool.stats()
                for backend in manager.backends:
                    setattr(stats, backend.name, backend.stats())
                stats.pages_to_device = manager.pages_to_device
                stats.pages_to_host = manager.pages_to_host
                stats.peer = self._peers.stats if self._peers else None
                self._frontend.send(message)
            case m.ClearCache():
                manager.cancel_prefetches()
                if self._peers:
                    self._peers.pause()
                await asyncio.gather(*self._transfers)
                self._tasks.create_task(self._clear(manager, message))
            case m.PageSource() | m.HeldForPeer() if self._peers:
                self._peers.on_message(message)
            case m.Draining() if self._peers:
                self._peers.pause()
            case m.Closed():
                if self._peers:
                    self._serving.cancel()
                manager.cancel_prefetches()
                await asyncio.gather(*(backend.flush() for backend in manager.backends))
                if self._draft_cache:
                    await self._draft_cache.flush()

    def _start_transfer(self, transfer: Coroutine[None, None, Any]) -> asyncio.Task[Any]:
        task = self._tasks.create_task(transfer)
        self._transfers.add(task)
        task.add_done_callback(self._transfers.discard)
        return task

    async def _fetch(self, manager: TierManager, fetch: m.Fetch) -> None:
        await manager.end_prefetch(fetch.request_id)
        overlaps = self._arrivals is not None
        result = await manager.fetch(
            fetch.pages,
            fetch.compute_seconds_per_page,
            by_layers=overlaps,
            may_split=overlaps and fetch.may_split and not self._peers,  # a peer may have more
        )
        upload, split = result.upload, result.split
        if self._peers:
            result = await self._peers.fetch_rest(fetch.request_id, fetch.pages, result)
        diagnosis = MissDiagnosis(result.miss)
        hits = sum(map(bool, result.tiers)) + (split.num_pages if split else 0)
        if hits < len(fetch.pages) and result.miss != "unavailable":  # or it would time out again
            found = fetch.prompt.fingerprint(len(fetch.pages) - hits) if fetch.prompt else None
            for backend in manager.backends:
                missed = fetch.pages[hits]._replace(fingerprint=found)
                diagnosis = diagnosis.merge(await backend.diagnose(missed))
        fetched = m.Fetched(fetch.request_id, result.tiers, *diagnosis, result.loaded_at)
        if fetch.probes:
            within_hit = len(fetch.probes) - len(fetch.pages) + len(result.tiers)
            probes = [PageRef(key, tenant=fetch.tenant) for key in fetch.probes[:within_hit]]
            fetched.probed = await self._probe(manager, probes, result.peer)
        fetched.peer, fetched.split = result.peer, split
        if upload:
            await self._send_while_arriving(fetch, fetched, upload)
        else:
            self._scheduler.send(fetched)

    async def _send_while_arriving(
        self, fetch: m.Fetch, fetched: m.Fetched, upload: LayeredUpload
    ) -> None:
        assert self._arrivals is not None
        self._arrivals[fetch.request_id] = arrival = upload.arrival
        fetched.num_arriving = arrival.num_pages
        self._scheduler.send(fetched)
        await upload.task
        if self._arrivals.get(fetch.request_id) is arrival:  # a preempted request fetches again
            del self._arrivals[fetch.request_id]
        self._scheduler.send(m.Stored([p.device_page for p in fetch.pages[: arrival.num_pages]]))

    async def _fetch_back(self, manager: TierManager, fetch: m.FetchBack) -> None:
        found, miss, loaded_at, *_ = await manager.fetch_back(fetch.pages, fetch.tier)
        tiers = [tier for tier in found if tier]
        self._scheduler.send(m.FetchedBack(fetch.request_id, fetch.start, tiers, miss, loaded_at))

    async def _probe(self, manager: TierManager, pages: list[PageRef], peer: int | None) -> int:
        """Each key that is tried in vain costs far less than the page that must be recomputed."""
        found = await manager.find_last(pages)
        if self._peers and peer is not None:
            for count in range(len(pages), found, -1):
                if await self._peers.has(peer, pages[count - 1]):
                    return count
        return found

    async def _fetch_group(self, manager: TierManager, fetch: m.FetchGroup) -> None:
        tiers = (await manager.fetch(fetch.pages)).tiers
        if self._peers and fetch.peer is not None:
            tiers += (await self._peers.fetch_from(fetch.peer, fetch.pages[len(tiers) :])).tiers
        self._scheduler.send(m.Fetched(fetch.request_id, tiers, None))

    async def _store(self, manager: TierManager, message: m.Store | m.Touch) -> None:
        pages, rescore = message.pages, manager.host.pool.rescore
        if isinstance(message, m.Touch) and message.rescore:
            pages = [p for p in pages if not rescore(p.key, p.host_score) and p.device_page != -1]
        await (manager.store if isinstance(message, m.Store) else manager.touch)(pages)
        if self._peers:
            self._peers.server.notify({page.key for page in message.pages})
        self._scheduler.send(m.Stored([page.device_page for page in message.pages]))

    async def _clear(self, manager: TierManager, query: m.ClearCache) -> None:
        if self._peers:
            self._peers.resume()
        query.failed = not await manager.clear(query.tenant)
        if self._draft_cache and not await self._draft_cache.clear_tiers(query.tenant):
            query.failed = True
        self._frontend.send(query)
