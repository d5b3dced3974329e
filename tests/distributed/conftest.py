"""Real ranks and real collectives in the test's own process, which spares the start of others."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from engine.core.ranks import leader
from engine.core.ranks.rank import Rank
from engine.distributed.messages import ToRank
from engine.ipc.mailbox import Handler
from engine.protocol import messages as m
from engine.worker.devices.cpu import CpuDevice
from engine.worker.devices.device import Device


def carried(message, kinds):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kinds)


class InProcess:
    """A `Process`. `before` may replace what it is sent."""

    def __init__(self, incoming, inbox):
        self.rank, self.before, self._inbox = Rank(), lambda message: message, inbox
        core = Handler(lambda message: inbox.send(carried(message, incoming)))
        self._running = asyncio.create_task(self.rank.run(core))

    def send(self, message):
        self.rank.send(self.before(carried(message, ToRank)))

    async def stop(self, grace):
        self._running.cancel()
        self._inbox.send(m.Closed())


@pytest.fixture
def ranks(monkeypatch):
    """All but the first of each core, in the order of their starts."""
    started = []
    gc.collect()  # Earlier ranks left gloo's threads, which poll until their groups are collected.

    class Spawner:
        async def spawn(module, incoming, inbox):
            if not started:  # Each rank waits in a thread for the others, and 2 cores get only 6.
                asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
            started.append(InProcess(incoming, inbox))
            return started[-1]

    monkeypatch.setattr(leader, "Child", Spawner)
    return started


@pytest.fixture
def gpu_captures(monkeypatch):
    """A GPU runs a step before it captures it, so ranks that capture different graphs hang."""
    record = CpuDevice.capture

    def capture(device, work):
        work()
        return record(device, work)

    monkeypatch.setattr(CpuDevice, "capture", capture)
    monkeypatch.setattr(CpuDevice, "max_cached_graph_tokens", Device.max_cached_graph_tokens)
