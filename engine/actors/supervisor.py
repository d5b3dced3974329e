"""The core process, from the front's side."""

import asyncio
import os
import socket
import sys
from typing import Any

from engine.actors.mailbox import Address, Link
from engine.messages import ToFront


class CoreProcess:
    """The core ends by itself when `link` closes, so it never outlives the front."""

    def __init__(self, process: asyncio.subprocess.Process, link: Link) -> None:
        self.link = link
        self._process = process

    @classmethod
    async def spawn(cls, inbox: Address[Any]) -> "CoreProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "engine.actors.core_main", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the front, which then stops the core
            )
        link = Link(ToFront, inbox)
        await link.connect(ours)
        return cls(process, link)

    async def stop(self, flush: bool) -> None:
        self.link.close()
        if not flush and self._process.returncode is None:
            self._process.kill()
        await self._process.wait()
