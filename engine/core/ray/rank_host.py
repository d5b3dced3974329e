"""Starting a model's other ranks on Ray."""

import asyncio
from typing import Any

import msgspec
import ray
from msgspec.structs import replace

from engine.core.ray import placements
from engine.core.ray.page_relay import PageRelay, find_host
from engine.core.ray.remote import Batch, RemoteProcess, spawn_child, take_batch
from engine.distributed.messages import StartRank, ToRank
from engine.ipc.child import Spawn
from engine.ipc.mailbox import Address, Mailbox
from engine.protocol.messages import StartCore


class RankHost:
    """The Ray actor that runs one rank. It has one client, so it ignores `client_id`."""

    def __init__(self, placement: str, rank: int) -> None:
        self._name = placements.ReplicaName.parse(placement)
        self._relay = PageRelay(self._name, rank)
        self._started = False

    async def attach(self, module: str, cwd: str) -> tuple[int, str]:
        self._outbox: Mailbox[Any] = Mailbox()
        self._child = await spawn_child(module, Any, self._outbox, cwd)
        return 0, ray.util.get_node_ip_address()

    async def send(self, client_id: int, batch: bytes) -> None:
        for message in msgspec.msgpack.decode(batch, type=list[msgspec.Raw]):
            self._child.send(message if self._started else await self._start(message))

    async def receive(self, client_id: int) -> Batch:
        return await take_batch(self._outbox)

    async def kill(self, client_id: int) -> None:
        self._child.kill()

    async def leave(self, client_id: int, grace: float) -> None:
        await self._child.stop(grace)
        self._relay.close()

    async def serve_pages(self, frame: bytes) -> bytes:
        """As `ReplicaHost.serve_pages`."""
        return await self._relay.serve_pages(frame)

    async def _start(self, encoded: msgspec.Raw) -> object:
        """The core's folder of sockets may be on another machine, so the rank gets one here."""
        message = msgspec.msgpack.decode(encoded, type=ToRank | StartCore)
        self._started = isinstance(message, StartRank | StartCore)
        if not (isinstance(message, StartRank) and message.start.replica.sockets):
            return encoded
        await self._relay.open()
        replica_host = await find_host(self._name)
        this = ray.get_runtime_context().current_actor
        await replica_host.add_rank_host.remote(message.rank, this)
        replica = replace(message.start.replica, sockets=self._relay.folder)
        return replace(message, start=replace(message.start, replica=replica))


def rank_spawner(placement: str, rank: int) -> Spawn:
    """Starts a process in the rank's bundle of a placement group. It ends with its caller."""

    def create_host() -> Any:
        placements.connect()
        group = placements.find(placements.ReplicaName.parse(placement))
        options = placements.in_bundle(group, placements.bundles_by_machine(group)[rank])
        return ray.remote(RankHost).options(**options).remote(placement, rank)

    async def spawn(module: str, incoming: Any, inbox: Address[Any]) -> RemoteProcess:
        host = await asyncio.to_thread(create_host)
        return await RemoteProcess.attach(host, module, incoming, inbox)

    return spawn
