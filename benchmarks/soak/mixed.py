"""Twice the traffic that a server can take, while its caches are damaged and its processes killed.

The first fifth of the run is warm-up. A new process starts with fresh memory, which would hide a
leak, so all live through the next two fifths. The kills and the migration come in the last two.
"""

import asyncio
import contextlib
import random
import sqlite3
import time
from collections.abc import Callable, Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from benchmarks.soak import processes
from benchmarks.soak.catalogue import good_requests
from benchmarks.soak.clients import Clients, Connector, Tally
from benchmarks.soak.damage import damage_pages, delete_index
from benchmarks.soak.findings import Finding
from benchmarks.soak.migration import OldFolder
from benchmarks.soak.model import HYBRID, write_model
from benchmarks.soak.verdict import Record, judge, troubles
from server.protocols.responses.store import store_file
from tests.support.server import Server, free_port
from tests.support.stores import PASSWORD, real_valkey

_WARM, _INDEX_DELETED, _FIRST_KILL = 0.2, 0.4, 0.6
_RUNNING, _QUEUED = 16, 48
_PATIENCE_SECONDS = 120
_KILLS, _OUTAGES = 16, 6  # at most, in the time of a whole run
_DISK_BYTES = 48 << 20
_SETTINGS = {
    "load_format": "dummy",
    "device": "cpu",
    "speculate": "auto",
    "api_server_count": 2,
    "max_num_seqs": _RUNNING,
    "max_queued": _QUEUED,
    # Each tier is too small for the traffic, so that all of them evict.
    "device_cache_tokens": 6144,
    "host_cache": "8MiB",
    "disk_cache": _DISK_BYTES,
}
_VALKEY_FLAGS = "--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"


class _RemoteStore(contextlib.ExitStack):
    """A real Valkey. `close` kills it, and it starts again empty, on the same port."""

    def __init__(self) -> None:
        super().__init__()
        self._port = free_port()
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{self._port}"

    def start(self) -> None:
        self.enter_context(real_valkey(*_VALKEY_FLAGS, port=self._port))


def run(scratch: Path, seconds: float) -> Iterator[Finding]:
    model = write_model(scratch / "model", 4, 4, 64, **HYBRID)  # type: ignore[arg-type]
    cache, record, store = scratch / "cache", Record(), _RemoteStore()
    old_folder = OldFolder(cache, _DISK_BYTES)
    settings = _SETTINGS | {"disk_cache_dir": cache, "remote_cache": store.url}
    with store:
        store.start()
        # One kernel thread leaves a core for the frontend and the clients.
        with Server(model, {"OMP_NUM_THREADS": "1"}, **settings) as server:
            soak = _Soak(server, store, cache, old_folder, record, seconds)
            uvloop.run(soak.run())
            _inspect_idle(server, record)
            record.exit_code, record.log = server.stop(), server.log
    record.worker_restarts = record.log.count("An HTTP worker has stopped")
    record.unmigrated_pages = old_folder.count_unmigrated()
    record.lost_old_pages = max(record.lost_old_pages, old_folder.count_lost())
    _, lingering = psutil.wait_procs(list(soak.seen), timeout=1)
    record.orphans = sum(map(processes.is_alive, lingering))
    return judge(record)


def _inspect_idle(server: Server, record: Record) -> None:
    try:
        record.restarts = server.settle()["core_restarts"]
    except OSError as error:
        record.held = str(error)
    time.sleep(0.5)  # for the connection that asked
    record.connections = sum(len(processes.client_ports(w)) for w in processes.workers_of(server))


class _Soak:
    _clients: Clients

    def __init__(
        self,
        server: Server,
        store: _RemoteStore,
        cache: Path,
        old_folder: OldFolder,
        record: Record,
        seconds: float,
    ) -> None:
        self.seen: set[psutil.Process] = set()
        """Every process that the server has had."""
        self._server, self._store = server, store
        self._cache, self._old_folder = cache, old_folder
        self._record, self._seconds = record, seconds
        self._dice = random.Random(0)
        self._visits: set[asyncio.Task[None]] = set()
        self._started = 0.0
        self._is_over = False

    async def run(self) -> None:
        record, timeout = self._record, aiohttp.ClientTimeout(total=_PATIENCE_SECONDS)
        url, connector = self._server.url, Connector(limit=0)
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
            self._clients = clients = Clients(session, self._dice)
            await clients.take_references(good_requests(self._dice, 96))
            record.capacity = await self._measure_capacity()
            clients.tally = record.tally = Tally(faults=clients.tally.faults)
            self._started = time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                for job in self._offer, self._damage, self._kill_store, self._watch_memory:
                    tasks.create_task(job())
                await self._pause_workers()
                await self._kill_processes()
                await self._wait_for_the_rest()
                self._is_over, record.seconds = True, time.monotonic() - self._started
            await asyncio.gather(*self._visits)
            await self._let_migration_end()

    @property
    def _progress(self) -> float:
        return (time.monotonic() - self._started) / self._seconds

    async def _sleep_until(self, progress: float) -> None:
        await asyncio.sleep((min(progress, 1) - self._progress) * self._seconds)

    async def _measure_capacity(self) -> float:
        """Requests a second, from enough patient clients to keep the batch full."""
        clients, seconds = self._clients, max(2, self._seconds / 60)
        deadline = time.monotonic() + 2 * seconds

        async def keep_asking() -> None:
            while time.monotonic() < deadline:
                await clients.record(clients.read())

        asking = asyncio.gather(*(keep_asking() for _ in range(_RUNNING * 3 // 2)))
        await asyncio.sleep(seconds)  # the cache fills
        before = clients.tally.outcomes["right"]
        await asyncio.sleep(seconds)
        served = clients.tally.outcomes["right"] - before
        await asking
        if not served:
            raise RuntimeError(f"no request was served: {clients.tally}")
        return served / seconds

    async def _offer(self) -> None:
        """Poisson arrivals, whatever the server does. Rude clients come on top of the load."""
        clients = self._clients
        loads = {clients.read: 1.8, clients.dawdle: 0.2, clients.leave: 0.3, clients.blunder: 0.2}
        rate, due = sum(loads.values()) * self._record.capacity, self._started
        while not self._is_over:
            due += self._dice.expovariate(rate)
            await asyncio.sleep(max(0, due - time.monotonic()))
            (visit,) = self._dice.choices(list(loads), list(loads.values()))
            self._record.offered += visit in (clients.read, clients.dawdle)
            task = asyncio.create_task(clients.record(visit()))
            self._visits.add(task)
            task.add_done_callback(self._visits.discard)

    async def _damage(self) -> None:
        """The index goes before the migration begins, since the pages that it lists go with it."""
        has_index = True
        while not self._is_over:
            await asyncio.to_thread(damage_pages, self._cache, random.Random(), 0.01)
            if has_index and self._progress > _INDEX_DELETED:
                delete_index(self._cache)
                has_index = False
            await asyncio.sleep(min(1, self._seconds / 100))

    async def _kill_store(self) -> None:
        """It stays dead for a while after the server has noticed."""
        record, tally, period = self._record, self._record.tally, 1 / _OUTAGES
        await self._sleep_until(period / 2)
        while self._progress < 1 - period / 4:
            await asyncio.to_thread(self._store.close)
            failing = await self._until_stats(lambda stats: stats["remote"]["failing"])
            record.store_outages += failing
            right = tally.right["all"]
            await asyncio.sleep(self._seconds * period / 10)
            record.right_in_outages += tally.right["all"] - right
            await asyncio.to_thread(self._store.start)
            self._clients.store_returns += 1
            await self._sleep_until(self._progress + period * 0.9)

    async def _kill_processes(self) -> None:
        """Each round waits for the requests that saw the last, so none has an excuse to fail."""
        await self._sleep_until(_FIRST_KILL)
        self._old_folder.stop_old_server()
        while not self._record.core_kills or self._progress < 1:
            next_round = self._progress + 1 / _KILLS
            await self._kill_worker()
            await self._kill_core()
            await asyncio.gather(*self._visits, self._sleep_until(next_round))

    async def _kill_core(self) -> None:
        """While there are old pages, the kill comes as soon as some more have been moved."""
        record, old = self._record, self._old_folder
        core, before = processes.core_of(self._server), old.count_unmigrated()
        with contextlib.suppress(TimeoutError):
            await _until(lambda: not before or old.count_unmigrated() < before, seconds=10)
        core.kill()
        self._clients.core_kills = record.core_kills = record.core_kills + 1
        record.kills_in_migration += 0 < old.count_unmigrated() < old.num_pages
        record.lost_old_pages = max(record.lost_old_pages, await asyncio.to_thread(old.count_lost))
        await self._until_stats(lambda stats: stats["core_restarts"] >= record.core_kills)

    async def _kill_worker(self) -> None:
        """The younger, so that one's memory is watched to the end.

        It is paused first, so that its connections are known exactly.
        """
        await _until(lambda: self._server.log.count("worker is back") == self._record.worker_kills)
        worker = processes.workers_of(self._server)[-1]
        await _until(lambda: len(processes.client_ports(worker)) >= _RUNNING)
        worker.suspend()
        try:
            await _until_stopped(worker)
            self._clients.doomed_ports = processes.client_ports(worker)
            self.seen.update(worker.children())
        finally:
            worker.kill()
        self._record.worker_kills += 1

    async def _wait_for_the_rest(self) -> None:
        """A short run goes on for a while, if some trouble has yet to happen."""
        record, old = self._record, self._old_folder
        record.migrated_under_load = old.num_pages - old.count_unmigrated()
        with contextlib.suppress(TimeoutError):
            await _until(lambda: all(troubles(record).values()), seconds=30)

    async def _let_migration_end(self) -> None:
        """It gives way to a busy server's writes, and in a full folder it waits for the next."""
        left, deadline = self._old_folder.count_unmigrated, time.monotonic() + _PATIENCE_SECONDS
        while (before := left()) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
            if left() == before:
                await self._clients.record(self._clients.read())

    async def _pause_workers(self) -> None:
        """In the warm-up each takes all of the load for a while, as it must when the other dies."""
        for worker in processes.workers_of(self._server):
            await asyncio.sleep(self._seconds * _WARM / 6)
            try:
                # A worker that stopped with this lock would keep the other from storing responses.
                with contextlib.closing(sqlite3.connect(store_file(self._cache))) as responses:
                    responses.execute("BEGIN EXCLUSIVE")
                    worker.suspend()
                    await _until_stopped(worker)
                await asyncio.sleep(min(self._seconds * _WARM / 6, _PATIENCE_SECONDS / 6))
            finally:
                worker.resume()

    async def _watch_memory(self) -> None:
        """Of each process that is there after the warm-up, for as long as it lives."""
        await self._sleep_until(_WARM)
        watched = processes.by_name(self._server)
        while not self._is_over:
            self.seen.update(self._server.processes)
            for name, process in watched.items():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if (size := processes.own_memory(process)) and processes.is_alive(process):
                        self._record.memory.setdefault(name, []).append(size)
            await asyncio.sleep(max(0.2, self._seconds / 600))

    async def _until_stats(self, holds: Callable[[Any], object]) -> bool:
        """False if the run ended first."""
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not self._is_over:
                # There may be no core, or the worker that was asked may be killed.
                with contextlib.suppress(OSError, HTTPException):
                    if holds(await asyncio.to_thread(self._server.stats)):
                        return True
                await asyncio.sleep(0.2)
        return False


async def _until(holds: Callable[[], object], seconds: float = _PATIENCE_SECONDS) -> None:
    async with asyncio.timeout(seconds):
        while not holds():
            await asyncio.sleep(0.02)


async def _until_stopped(process: psutil.Process) -> None:
    await _until(lambda: process.status() == psutil.STATUS_STOPPED)
