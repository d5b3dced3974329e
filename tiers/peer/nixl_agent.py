"""Reading another replica's host arena through NIXL, and lending our own.

The server's `Offer` has a `Lease` in place of the bytes. The client reads them, and NIXL then
notifies the server, which lets go of the pages.
"""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from tiers.host.arena import Arena
from tiers.peer import wire
from tiers.peer.wire import Lease

T = TypeVar("T")

_POLL_SECONDS, _OVERDUE_POLL_SECONDS = 0.0001, 0.02
_LINGER_SECONDS = 600.0


class NixlAgent:
    """NIXL's own progress thread would spin for ever, so this polls, and only during a transfer.

    One thread makes every call. With `local`, all peers are on this machine.
    """

    def __init__(self, arena: Arena, local: bool) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        if local:  # UCX would listen on every interface
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        import nixl  # which is optional

        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
        self._agent = nixl.nixl_agent(f"kvtier-{secrets.token_hex(8)}", config)
        self._memory = arena.tensor  # which must outlive its registration
        self._agent.register_memory([(self._memory.data_ptr(), self._memory.nbytes, 0, "")], "DRAM")
        self._metadata: bytes = self._agent.get_agent_metadata()
        self._thread = ThreadPoolExecutor(1, "kvtier-nixl")
        self._peers: dict[bytes, bytes] = {}  # their names, by their metadata
        self._leases: set[bytes] = set()

    def lease(self, buffers: Sequence[memoryview]) -> Lease:
        """Offer parts of the arena. `wait_until_read` must follow."""
        self._leases.add(name := secrets.token_bytes(16))
        return Lease(name, self._metadata, list(map(_address, buffers)))

    async def wait_until_read(self, lease: Lease) -> None:
        """Raises TimeoutError at the deadline. A read after that fails its checksum if it must."""
        try:
            async with asyncio.timeout(wire.DEADLINE):
                while not await self._poll(lambda: self._is_read(lease)):
                    pass
        except TimeoutError:
            self._linger(lease, time.monotonic() + _LINGER_SECONDS)
            raise

    async def read(self, lease: Lease, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers` from the lease's first addresses, or raise ConnectionError.

        NIXL cannot call off a read, so this has no deadline: it ends when nothing more can come.
        """
        overdue_at = time.monotonic() + wire.DEADLINE
        try:
            if not buffers:
                await self._call(lambda: self._agent.send_notif(self._connect(lease), lease.name))
                return
            handle = await self._call(lambda: self._prepare(lease, buffers))
            try:
                await self._call(lambda: self._agent.transfer(handle))
                while not await self._poll(lambda: self._is_done(handle)):
                    if time.monotonic() > overdue_at:
                        await asyncio.sleep(_OVERDUE_POLL_SECONDS)
            finally:
                self._thread.submit(handle.release)
        except ConnectionError:
            if name := self._peers.pop(lease.agent, None):  # so that the next read connects anew
                with contextlib.suppress(ConnectionError):
                    await self._call(lambda: self._agent.remove_remote_agent(name))
            raise

    def _is_read(self, lease: Lease) -> bool:
        for names in self._agent.get_new_notifs().values():
            self._leases.difference_update(names)
        return lease.name not in self._leases

    def _linger(self, lease: Lease, until: float) -> None:
        """Over TCP, an overdue read can end, and free its slots, only while this side polls."""
        if lease.name in self._leases and time.monotonic() < until:
            self._thread.submit(self._is_read, lease)
            asyncio.get_running_loop().call_later(_OVERDUE_POLL_SECONDS, self._linger, lease, until)
        else:
            self._leases.discard(lease.name)

    def _connect(self, lease: Lease) -> bytes:
        if lease.agent not in self._peers:
            self._peers[lease.agent] = self._agent.add_remote_agent(lease.agent)
        return self._peers[lease.agent]

    def _prepare(self, lease: Lease, buffers: Sequence[memoryview]) -> Any:
        ours, theirs = (
            self._agent.get_xfer_descs(
                [(at, len(buffer), 0) for at, buffer in zip(addresses, buffers, strict=False)],
                "DRAM",
            )
            for addresses in (map(_address, buffers), lease.addresses)
        )
        return self._agent.initialize_xfer("READ", ours, theirs, self._connect(lease), lease.name)

    def _is_done(self, handle: Any) -> bool:
        if (state := self._agent.check_xfer_state(handle)) == "ERR":
            raise ConnectionError("the read failed")
        return state == "DONE"

    async def _poll(self, has_ended: Callable[[], bool]) -> bool:
        def poll() -> bool:
            if not (ended := has_ended()):
                time.sleep(_POLL_SECONDS)
            return ended

        return await self._call(poll)

    async def _call(self, call: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, call)
        except Exception as error:  # NIXL's errors have no base class of their own
            raise ConnectionError(f"NIXL: {error}") from None


def _address(buffer: memoryview) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data
