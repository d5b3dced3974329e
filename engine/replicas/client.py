"""The `CoreClient` for several replicas, on this machine or on Ray."""

import asyncio
import contextlib
import importlib.util
import itertools
import logging
from collections.abc import Coroutine
from typing import Any

from msgspec.structs import replace

from engine.config import EngineConfig
from engine.core.client import CoreClient
from engine.core.supervisor import Supervisor
from engine.errors import EngineError, InvalidRequest
from engine.ipc.mailbox import Address
from engine.ipc.task_queue import TaskQueue
from engine.protocol import messages as m
from engine.replicas.dispatcher import ReplicaHandle
from engine.replicas.launcher import Launcher, LocalLauncher
from engine.replicas.replica_set import ReplicaSet

log = logging.getLogger("kvtier")

DRAIN_SECONDS = 30.0
_RETRY_SECONDS = 5.0


def make_core_client(config: EngineConfig, owner: Address[Any], name: str = "") -> CoreClient:
    if not config.replicated:
        return Supervisor(owner, name=name)
    if config.distributed_executor_backend != "ray":
        return ReplicatedCoreClient(config, owner, LocalLauncher(config))
    if importlib.util.find_spec("ray") is None:
        raise EngineError('distributed_executor_backend ray needs: pip install ".[ray]" in a clone')
    from engine.replicas.ray.launcher import RayLauncher  # Ray is optional, and slow to import

    return ReplicatedCoreClient(config, owner, RayLauncher(config))


class ReplicatedCoreClient:
    """Starts, adds and removes replicas. `ReplicaSet` handles their messages."""

    _start: m.StartCore

    def __init__(self, config: EngineConfig, owner: Address[Any], launcher: Launcher) -> None:
        self._config = config
        self._owner = owner
        self._launcher = launcher
        self._changes = TaskQueue()
        self._replicas = ReplicaSet(config, owner, lambda: self._changes.start(self._sync()))
        self._supervisor_tasks: dict[int, asyncio.Task[None]] = {}
        self._removed_restarts = 0

    @property
    def healthy(self) -> bool:
        serving = (r for r in self._replicas.decoders if r.state == "serving")
        return any(r.supervisor.healthy and not r.lost_weights for r in serving)

    @property
    def restarts(self) -> int:
        return self._removed_restarts + sum(r.supervisor.restarts for r in self._replicas.values())

    @property
    def max_num_seqs(self) -> int:
        return sum(r.supervisor.max_num_seqs for r in self._replicas.decoders)

    async def spawn(self) -> None:
        decoders = self._config.dp - self._config.prefill_replicas
        roles = await self._launcher.open({i: i >= decoders for i in range(self._config.dp)})
        await _gather(*(self._create(*role).supervisor.spawn() for role in sorted(roles.items())))

    async def load(self, start: m.StartCore) -> m.Ready:
        self._start = start
        readies = await _gather(*map(self._load, self._replicas.values()))
        if len({ready.root for ready in readies}) > 1:
            raise EngineError("the replicas differ in their model's files or their kind of device")
        smallest = min(readies, key=lambda ready: ready.device_cache_tokens)
        self._start = start.pinned_to(smallest)
        for replica in self._replicas.values():
            self._replicas.on_ready(replica)
        prefillers = len(readies) - len(self._replicas.decoders)
        roles = f" ({prefillers} for prefill)" if prefillers else ""
        heading = f"replicas: {len(readies)}{roles}, routing: {self._config.routing}. Each has:"
        summary = [heading, *smallest.summary]
        return replace(smallest, max_num_seqs=self.max_num_seqs, summary=summary)

    def send(self, message: m.ToCore) -> None:
        self._replicas.send(message)

    async def run(self) -> None:
        for replica in self._replicas.values():
            self._supervise(replica)
        self._notify_frontends()  # one that started at the same time may have seen only some
        self._changes.start(self._sync())

    async def stop(self) -> None:
        self._owner.send(m.Failed("the engine has stopped"))
        for replica in self._replicas.values():
            replica.state = "gone"
        for task in self._supervisor_tasks.values():
            task.cancel()
        await self._changes.close()
        await asyncio.gather(*(replica.supervisor.stop() for replica in self._replicas.values()))
        await self._launcher.close()

    async def add_replica(self, prefill: bool) -> int:
        if prefill and not self._config.has_peers:
            cause = "disable_peer_fetch or enable_dp_attention"
            raise InvalidRequest(f"no pages move with {cause}, so none can prefill", "role")
        return await self._changes.start(self._add(prefill))

    async def remove_replica(self, index: int) -> None:
        await self._changes.start(self._remove(index))

    def _create(self, index: int, prefill: bool) -> ReplicaHandle:
        return self._replicas.create(index, prefill, self._launcher.spawner(index))

    def _supervise(self, replica: ReplicaHandle) -> None:
        self._supervisor_tasks[replica.index] = asyncio.create_task(replica.supervisor.run())

    async def _load(self, replica: ReplicaHandle) -> m.Ready:
        start = replace(self._start, replica=self._launcher.replica_info(replica.index))
        replica.ready = await replica.supervisor.load(start)
        return replica.ready

    async def _add(self, prefill: bool) -> int:
        taken = {*self._replicas, *(await self._launcher.discover() or ())}
        index = next(index for index in itertools.count() if index not in taken)
        await self._launcher.reserve(index, prefill)
        try:
            await self._start_replica(index, prefill)
        except EngineError:
            await self._launcher.release(index)
            raise
        self._notify_frontends()
        return index

    async def _remove(self, index: int) -> None:
        if (replica := self._replicas.get(index)) is None:
            raise InvalidRequest(f"there is no replica {index}", "replica")
        if not any(r.state == "serving" and r is not replica for r in self._replicas.decoders):
            raise InvalidRequest(f"replica {index} is the only one that can serve", "replica")
        if replica.state == "serving":
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._replicas.drain(replica).wait(), DRAIN_SECONDS)
        await self._stop_replica(replica)
        await self._launcher.release(index)
        log.info("Replica %d has been removed", index)
        self._notify_frontends()

    async def _start_replica(self, index: int, prefill: bool) -> None:
        replica = self._create(index, prefill)
        try:
            await replica.supervisor.spawn()
            await self._load(replica)
        except (EngineError, OSError) as error:
            await self._stop_replica(replica)
            raise EngineError(f"replica {index} did not start: {error}") from None
        self._supervise(replica)
        self._replicas.on_ready(replica)
        log.info("Replica %d has joined", index)

    async def _stop_replica(self, replica: ReplicaHandle) -> None:
        self._replicas.deactivate(replica, "gone")
        if task := self._supervisor_tasks.pop(replica.index, None):
            task.cancel()
        await replica.supervisor.stop()
        self._removed_restarts += self._replicas.pop(replica.index).supervisor.restarts

    def _notify_frontends(self) -> None:
        """Tell the other frontends of a `replica_group` to look at the replicas again."""
        for replica in self._replicas.values():
            if replica.active and self._config.replica_group:
                replica.supervisor.send(m.ReplicasChanged())

    async def _sync(self) -> None:
        """Catch up with the replicas that other frontends have added and removed."""
        if (roles := await self._launcher.discover()) is None:
            return
        for replica in [r for r in self._replicas.values() if roles.get(r.index) != r.prefill]:
            await self._stop_replica(replica)
            log.info("Replica %d has been removed", replica.index)
        try:
            for index in sorted(roles.keys() - self._replicas.keys()):
                await self._start_replica(index, roles[index])
        except EngineError as error:
            log.error("%s", error)
            self._changes.start(self._sync(), delay=_RETRY_SECONDS)


async def _gather(*coroutines: Coroutine[None, None, Any]) -> list[Any]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
