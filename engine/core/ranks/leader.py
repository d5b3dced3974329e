"""Starting a model's ranks from the core, and presenting them as one `Worker`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from engine.core.ranks.rank import Rank, describe_error
from engine.core.worker_actors import Worker
from engine.distributed.balancer import Balancer
from engine.distributed.collectives import LOOPBACK
from engine.distributed.lockstep import Lockstep, SchedulerLinks
from engine.distributed.messages import FromRank, RankDone, RankReady, StartRank, StoreEntry
from engine.distributed.relay import Relay
from engine.errors import EngineError
from engine.ipc.child import Child
from engine.ipc.mailbox import Address, Handler, Mailbox
from engine.protocol import messages as m

log = logging.getLogger("kvtier")


class Leader:
    """If any rank dies or fails, the core ends, and its supervisor restarts all of them."""

    _relay: Relay | Lockstep

    def __init__(self, start: m.StartCore) -> None:
        self._start, self._count = start, start.config.devices_per_replica
        self._rank0 = Rank()
        self._ranks: list[Address[Any]] = [self._rank0]
        self._reports: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._failed = False
        self.schedulers: list[SchedulerLinks] = []
        """Once it is open: if each rank needs a scheduler of its own, their addresses."""
        self._inboxes = [Handler(partial(self._on_message, rank)) for rank in range(self._count)]

    @contextlib.asynccontextmanager
    async def open(self, scheduler: Mailbox[Any], frontend: Address[Any]) -> AsyncIterator[Worker]:
        async with contextlib.AsyncExitStack() as stack:
            addresses = await self._spawn(stack)
            stack.callback(asyncio.create_task(self._rank0.run(self._inboxes[0])).cancel)
            for rank, address in enumerate(addresses):
                self._ranks[rank].send(StartRank(self._start, rank, address))
            readies = await self._collect_reports()
            try:
                yield self._as_worker(readies, scheduler, frontend)
            except ExceptionGroup as errors:
                log.error("The core cannot go on: %s", cause := describe_error(errors))
                raise EngineError(cause) from None

    async def _spawn(self, stack: contextlib.AsyncExitStack) -> list[str]:
        """Start every rank but rank 0, and return the IP addresses of all."""
        addresses = [LOOPBACK]
        if placement := self._start.replica.placement:
            from ray.util import get_node_ip_address  # Ray is optional, and slow to import

            from engine.core.ray.rank_host import rank_spawner

            addresses = [get_node_ip_address()]
        for rank in range(1, self._count):
            spawn = rank_spawner(placement, rank) if placement else Child.spawn
            process = await spawn("engine.core.ranks.main", FromRank, self._inboxes[rank])
            stack.push_async_callback(process.stop, 0)
            self._ranks.append(process)
            addresses.append(process.machine if placement else LOOPBACK)
        return addresses

    def _as_worker(
        self, readies: list[RankReady], scheduler: Mailbox[Any], frontend: Address[Any]
    ) -> Worker:
        first = readies[0]
        for rank, ready in enumerate(readies):
            if replace(ready, machine=first.machine) != first:
                raise EngineError(f"ranks 0 and {rank} differ in the model's files or in kernels")
        config, machines = self._start.config, [ready.machine for ready in readies]
        if config.enable_dp_attention:
            return self._in_lockstep(machines, scheduler, frontend)
        relay = self._relay = Relay(config, self._ranks, machines, scheduler, frontend)
        loaded, tiers, *_ = self._rank0.worker
        more = f", cp {config.cp}" * (config.cp > 1)
        more += ", whole experts" * config.enable_expert_parallel
        tiers.summary.insert(0, f"{self._count} ranks: tp {config.tp}, pp {config.pp}{more}")
        executor, tier_actor = Handler(relay.to_executor), Handler(relay.to_tiers)
        return Worker(loaded, tiers, executor, tier_actor, self._collect_reports)

    def _in_lockstep(
        self, machines: list[str], inbox: Mailbox[Any], frontend: Address[Any]
    ) -> Worker:
        worker = self._rank0.worker
        tiers = worker.tiers._replace(page_bytes=worker.tiers.page_bytes // self._count)
        tiers.summary.insert(0, f"{self._count} ranks attend apart, and each has these tokens:")
        pages = max(tiers.capacities["device"], tiers.capacities["host"])
        balancer = Balancer(self._count, worker.loaded.limits.page_size, pages)
        lockstep = Lockstep(self._start.config, self._ranks, machines, balancer, frontend)
        self._relay, self.schedulers = lockstep, lockstep.schedulers

        async def run() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(lockstep.run(inbox))
                await self._collect_reports()

        return worker._replace(tiers=tiers, run=run)

    async def _collect_reports(self) -> list[Any]:
        """Wait for each rank's `RankReady` or, later, its `RankDone`. Raises the first failure."""
        reports: dict[int, Any] = {}
        while len(reports) < self._count:
            rank, report = await self._reports.get()
            if isinstance(report, EngineError):
                raise report
            reports[rank] = report
        return [reports[rank] for rank in range(self._count)]

    def _on_message(self, rank: int, message: Any) -> None:
        try:
            match message:
                case StoreEntry():
                    for other in self._ranks[:rank] + self._ranks[rank + 1 :]:
                        other.send(message)
                case RankReady() | RankDone():
                    self._reports.put_nowait((rank, message))
                case m.Failed(reason):
                    raise EngineError(reason)
                case m.Closed():
                    raise EngineError(f"rank {rank} has died")
                case _ if not self._failed:
                    self._relay.on_message(rank, message)
        except EngineError as error:
            self._failed = True
            self._reports.put_nowait((rank, error))
