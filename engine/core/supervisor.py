"""Keeping one core alive: starting it, watching its progress, and restarting it."""

import asyncio
import logging
import time
from typing import Any

from engine.errors import EngineError, InvalidRequest
from engine.ipc.child import Child, Process, Spawn
from engine.ipc.mailbox import Address, Mailbox
from engine.protocol import messages as m
from engine.protocol.stats import Stats
from engine.scheduler.activity_log import ActivityLog

log = logging.getLogger("kvtier")

_PROBE_ID = -1  # the request id of the watchdog's stats queries
_PROBES_PER_TIMEOUT = 20
_MIN_BACKOFF, _MAX_BACKOFF = 1.0, 60.0
_NO_REPLICAS = "this server has no replicas: start it with dp above 1, or on Ray"


class Supervisor:
    """The `CoreClient` for a single core. Each replica also has one."""

    _child: Process
    _inbox: Mailbox[Any]
    _start: m.StartCore

    def __init__(self, owner: Address[Any], spawn: Spawn = Child.spawn, name: str = "") -> None:
        self.restarts = 0
        self.max_num_seqs = 0
        self.machine = ""
        self._spawn = spawn
        self._spawned = False
        self._name = name or "The core"
        self._owner = owner
        self._activity = ActivityLog(name and f"{name}: ")
        self._serving = False
        self._stalled_seconds = 0.0
        self._progress = 0, 0.0
        self._timeout = 0.0

    @property
    def healthy(self) -> bool:
        """A core is up, and has not been stuck for half of the time that gets it killed."""
        return self._serving and self._stalled_seconds <= self._timeout / 2

    async def spawn(self) -> None:
        self._inbox = Mailbox()
        self._child = await self._spawn("engine.core.main", m.ToFrontend, self._inbox)
        self._spawned, self.machine = True, self._child.machine

    async def load(self, start: m.StartCore) -> m.Ready:
        self._child.send(start)
        first, *rest = await self._inbox.receive()
        if not isinstance(first, m.Ready):
            raise EngineError(
                first.reason if isinstance(first, m.Failed) else "the core died while loading"
            )
        for message in rest:
            self._inbox.send(message)
        self._start = start.pinned_to(first)
        self._timeout, self._serving = start.config.step_timeout, True
        self._stalled_seconds = 0
        self.max_num_seqs = first.max_num_seqs
        return first

    def send(self, message: m.ToCore) -> None:
        self._child.send(message)

    def kill(self) -> None:
        """Kill the core, so that `run` starts another."""
        self._child.kill()

    async def run(self) -> None:
        backoff = 0.0
        while True:
            started = time.monotonic()
            watchdog = asyncio.create_task(self._watchdog())
            try:
                await self._relay_until_closed()
            finally:
                watchdog.cancel()
            log.error("%s has stopped. Starting another.", self._name)
            if time.monotonic() - started > _MAX_BACKOFF:
                backoff = 0.0
            while not self._serving:
                await self._child.stop(grace=0)
                await asyncio.sleep(backoff)
                backoff = min(max(2 * backoff, _MIN_BACKOFF), _MAX_BACKOFF)
                await self._restart()

    async def stop(self) -> None:
        serving, self._serving = self._serving, False
        self._owner.send(m.Failed("the engine has stopped"))
        if self._spawned:
            await self._child.stop(grace=m.FLUSH_SECONDS + 1 if serving else 0)

    async def add_replica(self, prefill: bool) -> int:
        raise InvalidRequest(_NO_REPLICAS)

    async def remove_replica(self, index: int) -> None:
        raise InvalidRequest(_NO_REPLICAS)

    async def _relay_until_closed(self) -> None:
        while self._serving:
            for message in await self._inbox.receive():
                match message:
                    case m.GetStats(request_id, Stats() as stats) if request_id == _PROBE_ID:
                        self._on_probe_answer(stats)
                    case m.Closed() | m.Failed():
                        self._serving = False
                    case _:
                        self._owner.send(message)
        self._activity.pause()
        self._owner.send(m.Closed())

    async def _restart(self) -> None:
        try:
            await self.spawn()
            self._owner.send(await self.load(self._start))
        except (EngineError, OSError) as error:
            log.error("%s did not start, and will be tried again: %s", self._name, error)
            self._owner.send(m.Failed(f"the engine's core did not restart: {error}"))
        else:
            self.restarts += 1
            log.info("%s is back", self._name)

    def _on_probe_answer(self, stats: Stats) -> None:
        progress = stats.steps, stats.tower_seconds
        idle, stepped = not (stats.running or stats.queued), progress != self._progress
        if idle and not stepped:
            self._activity.pause()
        else:
            self._activity.note(stats)
        # Waiting for another replica's pages is no stall: that replica has its own watchdog.
        waits_for_peer = stats.peer and 0 < stats.running <= stats.peer.waiting_requests
        if stepped or waits_for_peer or idle:
            self._stalled_seconds, self._progress = 0, progress

    async def _watchdog(self) -> None:
        """Probe the core, whether or not any client is waiting, and kill it if it stalls."""
        interval = min(self._timeout / _PROBES_PER_TIMEOUT, 5)
        while True:
            await asyncio.sleep(interval)
            self._stalled_seconds += interval  # not the clock, which runs on while we are paused
            if self._stalled_seconds > self._timeout:
                log.error("%s has made no progress in %g seconds", self._name, self._timeout)
                self._child.kill()
            self._child.send(m.GetStats(_PROBE_ID))
