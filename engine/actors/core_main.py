"""The core process. Its one argument is the descriptor of its socket to the front."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from typing import Any

import uvloop

from engine import messages as m
from engine.actors.mailbox import Link, Mailbox
from engine.errors import EngineError
from engine.logs import log_to_stderr

log = logging.getLogger("kvtier")


class FrontLink(Link):
    """Makes sure that the process ends once the front has gone, whatever it is busy with."""

    _ready = False

    def send(self, message: object) -> None:
        if isinstance(message, m.Ready):
            self._ready = True
            gc.freeze()  # or a full collection would walk all of torch in the middle of a step
            gc.enable()
        super().send(message)

    def connection_lost(self, error: Exception | None) -> None:
        asyncio.get_running_loop().call_later(m.FLUSH_SECONDS if self._ready else 0, os._exit, 1)
        super().connection_lost(error)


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
            await run_core(with_own_devices(start), inbox, front)
    except (EngineError, OSError) as error:
        front.send(m.Failed(str(error) or repr(error)))
    except Exception:
        log.exception("The core has failed")
        os._exit(1)
    os._exit(0)  # a thread that is stuck on a dead disk must not keep the process alive


if __name__ == "__main__":
    log_to_stderr()
    # A service manager signals every process at once, and the front still needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    uvloop.run(main(socket.socket(fileno=int(sys.argv[1]))))
