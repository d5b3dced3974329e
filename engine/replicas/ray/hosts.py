"""The Ray actor that runs a replica's core as its child process, and relays its messages.

So the core is the same process as without Ray, and Ray's work does not compete for its GIL.
"""

import asyncio
import itertools
import os
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
import ray
from msgspec.structs import replace

from engine.core.ray import placements
from engine.core.ray.page_relay import PageRelay
from engine.core.ray.remote import POLL_SECONDS, Batch, spawn_child, take_batch
from engine.ipc.child import Child
from engine.ipc.mailbox import Handler, Mailbox
from engine.protocol import messages as m
from engine.replicas.shared_core import MAX_CLIENTS, SharedCore

_LEASE_SECONDS = 4 * POLL_SECONDS
_UNUSED_SECONDS = 120.0  # longer than a frontend waits between restarts


@dataclass
class _Client:
    """One frontend's connection to a core."""

    core: "_Core"
    outbox: Mailbox[Any] = field(default_factory=Mailbox)
    last_seen: float = field(default_factory=time.monotonic)


class _Core(SharedCore):
    """One core process. Fills in the parts of `StartCore` that depend on this machine."""

    child: Child

    def __init__(self, sockets: str | None) -> None:
        super().__init__()
        self.core, self._sockets = Handler(self._to_child), sockets

    def _to_child(self, message: object) -> None:
        if isinstance(message, m.StartCore):
            config = replace(message.config, dp=_replicas_per_node())
            replica = replace(message.replica, sockets=self._sockets)
            message = replace(message, config=config, replica=replica)
        self.child.send(message)


class ReplicaHost:
    """Serves every frontend that attaches. The first to attach after a crash starts a new core."""

    def __init__(self, name: str, shared: bool, has_peers: bool) -> None:
        self._name = placements.ReplicaName.parse(name)
        self._shared, self._has_peers = shared, has_peers
        self._relay = PageRelay(self._name)
        self._rank_hosts: dict[int, Any] = {}
        self._core: _Core | None = None
        self._clients: dict[int, _Client] = {}
        self._client_ids = itertools.cycle(range(MAX_CLIENTS))
        self._lock = asyncio.Lock()
        self._decoder = msgspec.msgpack.Decoder(list[m.ToCore])
        self._shut_down = False
        self._watchdog: asyncio.Task[None] | None = None
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address  # for a core with ranks

    async def attach(self, module: str, cwd: str) -> tuple[int, str]:
        """Returns the frontend's client id, and this machine's address."""
        async with self._lock:
            if self._shut_down:
                raise ConnectionError("it has been removed")
            self._watchdog = self._watchdog or asyncio.create_task(self._drop_dead_clients())
            # An unshared core may have missed commands while its frontend was out of contact.
            if self._core is None or self._core.closed or not self._shared:
                self._core = await self._replace_core(module, cwd)
            client_id = next(each for each in self._client_ids if each not in self._clients)
            client = self._clients[client_id] = _Client(self._core)
            self._core.join(client_id, client.outbox)
            return client_id, ray.util.get_node_ip_address()

    async def send(self, client_id: int, batch: bytes) -> None:
        for message in self._decoder.decode(batch):
            self._clients[client_id].core.on_message(client_id, message)

    async def receive(self, client_id: int) -> Batch:
        self._clients[client_id].last_seen = time.monotonic()
        return await take_batch(self._clients[client_id].outbox)

    async def kill(self, client_id: int) -> None:
        self._clients[client_id].core.child.kill()

    async def leave(self, client_id: int, grace: float = 0) -> None:
        """Detach a frontend. The core keeps running."""
        if client := self._clients.pop(client_id, None):
            client.core.leave(client_id)
            client.outbox.send(m.Closed())

    async def shut_down(self, only_if_unused: bool) -> bool:
        """Let the core write its pages and end. Returns whether the replica is to be removed."""
        async with self._lock:
            if only_if_unused and self._clients:
                return False
            self._shut_down = True
            await self._stop_core(grace=m.FLUSH_SECONDS + 1)
            self._relay.close()
            return True

    async def serve_pages(self, frame: bytes) -> bytes:
        """Called by another replica's `PageRelay`. The answer crosses Ray's object store."""
        return await self._relay.serve_pages(frame)

    async def add_rank_host(self, rank: int, host: Any) -> None:
        self._rank_hosts[rank] = host

    async def rank_host(self, rank: int) -> Any:
        """The actor that serves a further rank's pages."""
        if rank not in self._rank_hosts:
            raise ConnectionError(f"rank {rank} has not started")
        return self._rank_hosts[rank]

    async def _replace_core(self, module: str, cwd: str) -> _Core:
        await self._stop_core(grace=0)
        if self._has_peers:
            await self._relay.open()
        core = _Core(self._relay.folder)
        core.child = await spawn_child(module, m.ToFrontend, core, cwd)
        return core

    async def _stop_core(self, grace: float) -> None:
        if self._core:
            await self._core.child.stop(grace)

    async def _drop_dead_clients(self) -> None:
        """Drop frontends that stop polling, and remove the replica once none is left."""
        used_at = time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = time.monotonic()
            for client_id, client in list(self._clients.items()):
                used_at = now
                if now - client.last_seen > _LEASE_SECONDS:
                    await self.leave(client_id)
            if now - used_at > _UNUSED_SECONDS and await self.shut_down(only_if_unused=True):
                await asyncio.to_thread(placements.remove, self._name)


def _replicas_per_node() -> int:
    """How many bundles like this one would fit on this machine, and so share its memory."""
    context = ray.get_runtime_context()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    taken = context.get_assigned_resources().items()
    fits = [node["Resources"][kind] // count for kind, count in taken if kind in ("CPU", "GPU")]
    return max(1, min(int(min(fits, default=1)), 1024))
