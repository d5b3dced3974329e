"""Where replicas run: on this machine, or on a Ray cluster."""

import shutil
import tempfile
from typing import Protocol

from engine.config import EngineConfig
from engine.ipc.child import Child, Spawn
from engine.protocol import messages as m
from tiers.peer.wire import make_socket_dir

Roles = dict[int, bool]
"""By replica index, whether it is a prefill replica."""


class Launcher(Protocol):
    async def open(self, wanted: Roles) -> Roles:
        """Reserve resources for `wanted`, or return the replicas that other frontends started."""

    async def reserve(self, replica: int, prefill: bool) -> None:
        """Reserve resources for one more replica, or raise EngineError."""

    async def release(self, replica: int) -> None:
        """Undo `reserve`."""

    async def discover(self) -> Roles | None:
        """The replicas that exist now, or None if no other frontend can change them."""

    def spawner(self, replica: int) -> Spawn:
        """The function that starts and restarts the replica's core."""

    def replica_info(self, replica: int) -> m.ReplicaInfo: ...

    async def close(self) -> None: ...


class LocalLauncher:
    """Runs each replica as a child process of the one frontend. Nothing can be reserved."""

    def __init__(self, config: EngineConfig) -> None:
        self._has_peers = config.has_peers
        self._socket_dir: str | None = None

    async def open(self, wanted: Roles) -> Roles:
        return wanted

    async def reserve(self, replica: int, prefill: bool) -> None: ...

    async def release(self, replica: int) -> None: ...

    async def discover(self) -> None: ...

    def spawner(self, replica: int) -> Spawn:
        return Child.spawn

    def replica_info(self, replica: int) -> m.ReplicaInfo:
        # Made this late so that there is a core to remove it, should the frontend be killed.
        if self._has_peers and not self._socket_dir:
            self._socket_dir = make_socket_dir(tempfile.gettempdir())
        return m.ReplicaInfo(replica, self._socket_dir)

    async def close(self) -> None:
        if self._socket_dir:
            shutil.rmtree(self._socket_dir, ignore_errors=True)
