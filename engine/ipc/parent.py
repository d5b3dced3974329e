"""A child process's connection to the parent that started it with `Child.spawn`."""

import asyncio
import gc
import os
import socket
import sys
from typing import Any, NoReturn

from engine.ipc.mailbox import Address, Link


class ParentLink(Link):
    """Ends this process when the parent's socket closes, whatever the process is busy with.

    `ready` is the type of the message by which the child reports that it has loaded. From then
    on it gets `grace` seconds to finish its work after the socket closes.
    """

    def __init__(
        self, incoming: Any, inbox: Address[Any], ready: type | None = None, grace: float = 0
    ) -> None:
        super().__init__(incoming, inbox)
        self._ready_type, self.grace, self._loaded = ready, grace, False

    async def open(self) -> None:
        await self.connect(socket.socket(fileno=int(sys.argv[1])))

    def send(self, message: object) -> None:
        if type(message) is self._ready_type:
            self._loaded = True
            gc.freeze()  # or a full collection would walk all of torch in the middle of a step
            gc.enable()
        super().send(message)

    def connection_lost(self, error: Exception | None) -> None:
        if not (self._loaded and self.grace):
            self.exit(0)
        asyncio.get_running_loop().call_later(self.grace, self.exit, 1)
        super().connection_lost(error)

    def exit(self, status: int) -> NoReturn:
        os._exit(status)  # a normal exit would wait for a thread that is stuck on a dead disk
