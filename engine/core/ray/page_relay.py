"""Peer page transfers on Ray: a rank asks its own actor, which asks that of the peer's same rank.

Rank 0's actor is the `ReplicaHost`, which is found by name and knows each other rank's `RankHost`.
"""

import asyncio
import contextlib
import shutil
from typing import Any

import msgspec
import ray

from engine.core.ray import placements
from tiers.peer.wire import NUMBER, RELAY, PageRequest, make_socket_dir, socket_path


class PageRelay:
    """Stands in for one rank of all other replicas, behind one socket in `folder`."""

    def __init__(self, name: placements.ReplicaName, rank: int = 0) -> None:
        self.folder: str | None = None
        self._name, self._rank = name, rank
        self._peers: dict[int, Any] = {}

    async def open(self) -> None:
        if self.folder is None:
            # Ray may kill this process and its core at once, so use Ray's own temporary folder.
            context = ray.get_runtime_context()
            self.folder = make_socket_dir(f"{context.get_temp_dir()}/{context.get_session_name()}")
            path = socket_path(self.folder, RELAY)
            self._server = await asyncio.start_unix_server(self._forward, path)

    def close(self) -> None:
        if self.folder:
            self._server.close()
            shutil.rmtree(self.folder, ignore_errors=True)

    async def serve_pages(self, frame: bytes) -> bytes:
        """This rank's answer to a `PageRequest`."""
        path = socket_path(self.folder, self._name.replica)
        reader, writer = await asyncio.open_unix_connection(path, limit=1 << 22)
        with contextlib.closing(writer):
            writer.write(frame)
            return await reader.read()

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass on this rank's request. If anything fails, the rank sees the connection close."""
        faults = OSError, EOFError, ValueError, ray.exceptions.RayError
        with contextlib.closing(writer), contextlib.suppress(*faults):
            (size,) = NUMBER.unpack(await reader.readexactly(NUMBER.size))
            request = msgspec.msgpack.decode(await reader.readexactly(size), type=PageRequest)
            writer.write(await self._ask(request))
            await writer.drain()

    async def _ask(self, request: PageRequest) -> bytes:
        if peer := self._peers.get(request.replica):
            with contextlib.suppress(ray.exceptions.RayActorError):  # it may have a successor
                return await peer.serve_pages.remote(request.frame())
        peer = await find_host(self._name._replace(replica=request.replica))
        if self._rank:
            peer = await peer.rank_host.remote(self._rank)
        self._peers[request.replica] = peer
        return await peer.serve_pages.remote(request.frame())


async def find_host(name: placements.ReplicaName) -> Any:
    """A replica's `ReplicaHost`. Raises ValueError if it has none."""
    return await asyncio.to_thread(ray.get_actor, name.actor_name, placements.NAMESPACE)
