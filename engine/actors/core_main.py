"""The core process. Its one argument is the descriptor of its socket to the front."""

import asyncio
import gc
import logging
import os
import shutil
import signal
import socket
import sys
from typing import Any, NoReturn

import psutil
import uvloop

from engine import messages as m
from engine.actors.mailbox import Link, Mailbox
from engine.errors import EngineError
from engine.logs import log_to_stderr

log = logging.getLogger("kvtier")


class FrontLink(Link):
    """Makes sure that the process ends once the front has gone, whatever it is busy with."""

    _ready = False
    _front = os.getppid()
    sockets: str | None = None
    """The replicas' folder, which the front removes unless it is killed."""

    def send(self, message: object) -> None:
        if isinstance(message, m.Ready):
            self._ready = True
            gc.freeze()  # or a full collection would walk all of torch in the middle of a step
            gc.enable()
        super().send(message)

    def connection_lost(self, error: Exception | None) -> None:
        asyncio.get_running_loop().call_later(m.FLUSH_SECONDS if self._ready else 0, self.exit, 1)
        super().connection_lost(error)

    def exit(self, status: int) -> NoReturn:
        """At once: a thread that is stuck on a dead disk must not keep the process alive."""
        if self.sockets and self._front_has_died():
            shutil.rmtree(self.sockets, ignore_errors=True)
        os._exit(status)

    def _front_has_died(self) -> bool:
        """Its socket closes before its children get a new parent, but after its memory has gone."""
        try:
            return os.getppid() != self._front or not psutil.Process(self._front).cmdline()
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


async def main(end: socket.socket) -> None:
    gc.disable()  # importing and loading make little garbage, and many collections
    from engine.actors.core import run_core
    from engine.cluster.devices import with_own_devices

    inbox: Mailbox[Any] = Mailbox()
    front = FrontLink(m.ToCore, inbox)
    await front.connect(end)
    start, *_ = await inbox.receive()
    try:
        if isinstance(start, m.Start):
            front.sockets = start.replica.sockets
            await run_core(with_own_devices(start), inbox, front)
    except (EngineError, OSError) as error:
        front.send(m.Failed(str(error) or repr(error)))
    except Exception:
        log.exception("The core has failed")
        front.exit(1)
    front.exit(0)


if __name__ == "__main__":
    log_to_stderr()
    # A service manager signals every process at once, and the front still needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    uvloop.run(main(socket.socket(fileno=int(sys.argv[1]))))
