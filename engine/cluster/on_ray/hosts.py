"""The Ray actors. Each keeps one of our processes as its child, and carries its messages.

So a core is the same process as on one machine, and Ray's work is not done under its GIL.
Messages cross Ray as bytes, a batch to a call.
"""

import asyncio
import contextlib
import itertools
import os
import shutil
import time
from typing import Any

import msgspec
import ray

from engine import messages as m
from engine.actors.child import Child
from engine.actors.mailbox import Mailbox
from engine.cluster.on_ray import placements
from engine.cluster.shared_core import SEATS, SharedCore
from engine.cluster.sites import socket_folder
from tiers.peer_wire import NUMBER, RELAY, Ask, socket_path

POLL_SECONDS = 5.0
"""How long a call waits for messages before it returns with none, to show that both ends live."""

_LEASE_SECONDS = 4 * POLL_SECONDS
_FORSAKEN_SECONDS = 120.0  # longer than a front waits between tries

Batch = tuple[bytes, bool]
"""Messages, and whether the process has ended."""


async def _take(outbox: Mailbox[Any]) -> Batch:
    messages = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(POLL_SECONDS):
            messages = await outbox.receive()
    sent = [message for message in messages if not isinstance(message, m.Closed)]
    return msgspec.msgpack.encode(sent), len(sent) < len(messages)


class RankHost:
    """Any module's process, for the one caller that owns this actor."""

    async def attach(self, module: str) -> tuple[int, str]:
        self._outbox: Mailbox[Any] = Mailbox()
        self._child = await Child.spawn(module, Any, self._outbox)
        return 0, ray.util.get_node_ip_address()

    async def send(self, seat: int, batch: bytes) -> None:
        for message in msgspec.msgpack.decode(batch):
            self._child.send(message)

    async def receive(self, seat: int) -> Batch:
        return await _take(self._outbox)

    async def kill(self, seat: int) -> None:
        self._child.kill()

    async def leave(self, seat: int, grace: float) -> None:
        await self._child.stop(grace)


class _Seat:
    def __init__(self, core: "_Core") -> None:
        self.core = core
        self.outbox: Mailbox[Any] = Mailbox()
        self.heard_at = time.monotonic()


class _Core:
    """One life of a replica's core. It is given this machine's part of the Start."""

    child: Child

    def __init__(self, sockets: str, neighbours: int) -> None:
        self.shared = SharedCore()
        self.shared.core = self
        self._sockets = sockets
        self._neighbours = neighbours

    def send(self, message: object) -> None:
        if isinstance(message, m.Start):
            replace, config = msgspec.structs.replace, message.config
            place = replace(message.replica, sockets=self._sockets if config.has_peers else None)
            message = replace(message, config=replace(config, dp=self._neighbours), replica=place)
        self.child.send(message)


class ReplicaHost:
    """A replica, for all the fronts that attach. The first after a core has died starts another."""

    def __init__(self, name: str) -> None:
        self._name = placements.Name.parse(name)
        self._sockets = socket_folder()
        self._core: _Core | None = None
        self._seats: dict[int, _Seat] = {}
        self._numbers = itertools.cycle(range(SEATS))
        self._one_change = asyncio.Lock()
        self._decoder = msgspec.msgpack.Decoder(list[m.ToCore])
        self._retired = False
        self._tasks: list[asyncio.Task[Any]] = []
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address  # for a core with ranks

    async def attach(self, module: str) -> tuple[int, str]:
        async with self._one_change:
            if self._retired:
                raise ConnectionError("it has been removed")
            if not self._tasks:
                relay = asyncio.start_unix_server(self._borrow, socket_path(self._sockets, RELAY))
                self._relay, self._tasks = await relay, [asyncio.create_task(self._watch())]
            if self._core is None or self._core.shared.closed:
                await self._stop_core(grace=0)
                core = _Core(self._sockets, _neighbours())
                core.child, self._core = await Child.spawn(module, m.ToFront, core.shared), core
            number = next(number for number in self._numbers if number not in self._seats)
            seat = self._seats[number] = _Seat(self._core)
            self._core.shared.join(number, seat.outbox)
            return number, ray.util.get_node_ip_address()

    async def send(self, seat: int, batch: bytes) -> None:
        shared = self._seats[seat].core.shared
        for message in self._decoder.decode(batch):
            shared.hear(seat, message)

    async def receive(self, seat: int) -> Batch:
        self._seats[seat].heard_at = time.monotonic()
        return await _take(self._seats[seat].outbox)

    async def kill(self, seat: int) -> None:
        self._seats[seat].core.child.kill()

    async def leave(self, seat: int, grace: float = 0) -> None:
        """The core goes on."""
        if left := self._seats.pop(seat, None):
            left.core.shared.leave(seat)
            left.outbox.send(m.Closed())

    async def retire(self, only_if_unused: bool) -> bool:
        """Let the core write its pages and end. Returns whether the replica is to be removed."""
        async with self._one_change:
            if only_if_unused and self._seats:
                return False
            self._retired = True
            await self._stop_core(grace=m.FLUSH_SECONDS + 1)
            shutil.rmtree(self._sockets, ignore_errors=True)
            return True

    async def lend(self, frame: bytes) -> bytes:
        """The core's answer to an Ask. Ray moves what is returned through its object store."""
        path = socket_path(self._sockets, self._name.replica)
        reader, writer = await asyncio.open_unix_connection(path, limit=1 << 22)
        with contextlib.closing(writer):
            writer.write(frame)
            return await reader.read()

    async def _borrow(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass on this core's Ask. If anything fails, the core sees the connection close."""
        faults = OSError, EOFError, ValueError, ray.exceptions.RayError
        with contextlib.closing(writer), contextlib.suppress(*faults):
            (size,) = NUMBER.unpack(await reader.readexactly(NUMBER.size))
            ask = msgspec.msgpack.decode(await reader.readexactly(size), type=Ask)
            name = self._name._replace(replica=ask.replica).of_host
            peer = await asyncio.to_thread(ray.get_actor, name, placements.NAMESPACE)
            writer.write(await peer.lend.remote(ask.frame()))
            await writer.drain()

    async def _stop_core(self, grace: float) -> None:
        if self._core:
            await self._core.child.stop(grace)

    async def _watch(self) -> None:
        """Drop the requests of a front that has died, and end when no front is left."""
        used_at = time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = time.monotonic()
            for number, seat in list(self._seats.items()):
                used_at = now
                if now - seat.heard_at > _LEASE_SECONDS:
                    await self.leave(number)
            if now - used_at > _FORSAKEN_SECONDS and await self.retire(only_if_unused=True):
                await asyncio.to_thread(placements.remove, self._name)


def _neighbours() -> int:
    """How many replicas like this one would fit on this machine, and so share its memory."""
    context = ray.get_runtime_context()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    taken = context.get_assigned_resources().items()
    fits = [node["Resources"][kind] // count for kind, count in taken if kind in ("CPU", "GPU")]
    return max(1, min(int(min(fits, default=1)), 1024))
