"""The tier manager's actor."""

import asyncio
from collections.abc import Coroutine

from engine import messages as m
from engine.actors.mailbox import Address, Mailbox
from tiers.manager import TierManager


class TierActor:
    """Each move is a task of its own, so that a slow one holds up no other."""

    def __init__(
        self,
        manager: TierManager | None,
        scheduler: Address[m.Fetched | m.Stored],
        front: Address[m.Question],
    ) -> None:
        self._manager = manager
        self._scheduler = scheduler
        self._front = front
        self._moves: set[asyncio.Task[None]] = set()

    async def run(self, inbox: Mailbox[m.ToTiers]) -> None:
        """Runs until told to stop, and then until pending writes have reached the disk."""
        async with asyncio.TaskGroup() as self._tasks:
            while True:
                for message in await inbox.receive():
                    if isinstance(message, m.Closed):
                        return await self._close()
                    if self._manager:
                        await self._handle(self._manager, message)
                    elif isinstance(message, m.GetStats | m.Clear):
                        self._front.send(message)

    async def _close(self) -> None:
        if self._manager:
            self._manager.drop_prefetches()
            await self._manager.flush()

    async def _handle(self, manager: TierManager, message: m.ToTiers) -> None:
        match message:
            case m.Fetch():
                self._move(self._fetch(manager, message))
            case m.Prefetch():
                self._move(manager.prefetch(message.pages, message.compute_seconds_per_page))
            case m.Store():
                self._move(self._store(manager, message))
            case m.GetStats(stats=m.Stats() as stats):
                stats.host, stats.disk = manager.host_stats(), manager.disk_stats()
                stats.pages_to_device = manager.pages_to_device
                stats.pages_to_host = manager.pages_to_host
                self._front.send(message)
            case m.Clear(request):
                manager.drop_prefetches()
                await asyncio.gather(*self._moves)
                self._tasks.create_task(self._report_cleared(request, manager.clear()))

    def _move(self, move: Coroutine[None, None, None]) -> None:
        task = self._tasks.create_task(move)
        self._moves.add(task)
        task.add_done_callback(self._moves.discard)

    async def _fetch(self, manager: TierManager, fetch: m.Fetch) -> None:
        found = await manager.fetch(fetch.pages, fetch.compute_seconds_per_page)
        self._scheduler.send(m.Fetched(fetch.request, found.tiers, found.miss))

    async def _store(self, manager: TierManager, store: m.Store) -> None:
        await manager.store(store.pages)
        self._scheduler.send(m.Stored([ref.page for ref in store.pages]))

    async def _report_cleared(self, request: int, clearing: asyncio.Task[bool]) -> None:
        self._front.send(m.Clear(request, failed=not await clearing))
