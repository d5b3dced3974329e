"""Starting a child process, and exchanging messages with it."""

import asyncio
import socket
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, Self

from engine.ipc.launching import launch
from engine.ipc.mailbox import Address, Link


class Process(Protocol):
    """A child on this machine or another. When it ends, its parent's inbox gets `Closed`."""

    machine: str

    def send(self, message: object) -> None: ...

    def kill(self) -> None: ...

    async def stop(self, grace: float) -> None:
        """Wait up to `grace` seconds for it to exit, and then kill it."""


Spawn = Callable[[str, Any, Address[Any]], Awaitable[Process]]
"""Starts a process, as `Child.spawn` does. Raises EngineError or OSError."""


class Child:
    """A process on this machine. Its `ParentLink` makes sure that it ends with its parent."""

    def __init__(self, process: subprocess.Popen[bytes], link: Link) -> None:
        self.machine = socket.gethostname()
        self._link = link
        self._process = process

    @classmethod
    async def spawn(
        cls,
        module: str,
        incoming: Any,
        inbox: Address[Any],
        cwd: str | None = None,
        shared: Sequence[int] = (),
    ) -> Self:
        """Run `module`. What it sends, of type `incoming`, goes to `inbox`."""
        process, ours = launch(module, cwd, shared)
        link = Link(incoming, inbox)
        try:
            await link.connect(ours)
        except BaseException:
            process.kill()
            process.wait()
            raise
        return cls(process, link)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: object) -> None:
        self._link.send(message)

    def kill(self) -> None:
        self._process.kill()

    async def stop(self, grace: float) -> None:
        self._link.close()
        thread = ThreadPoolExecutor(1)  # the loop's own may all be waiting for other children
        exited = asyncio.wrap_future(thread.submit(self._process.wait))
        thread.shutdown(wait=False)
        await asyncio.wait([exited], timeout=grace)
        self.kill()
        await exited
