"""Entry point of an HTTP worker."""

import contextlib
import shutil
import signal
import socket
from typing import Any

import uvloop

from engine.errors import EngineError
from engine.frontend.workers.worker import open_worker_frontend
from engine.ipc.launching import keep_torch_out
from engine.ipc.logs import log_to_stderr
from engine.ipc.mailbox import Mailbox
from engine.ipc.parent import ParentLink
from engine.protocol.messages import Failed
from server.app import create_worker_app
from server.http.serving import serving
from server.workers.forwarding import Forwarder
from server.workers.messages import StartWorker, WorkerReady


async def main() -> None:
    inbox: Mailbox[Any] = Mailbox()
    primary = ParentLink(StartWorker, inbox, ready=WorkerReady)
    await primary.open()
    start, *_ = await inbox.receive()
    primary.grace = start.config.drain_timeout + 1
    try:
        await _serve(start, primary, inbox)
    except (EngineError, OSError) as error:
        primary.send(Failed(str(error)))
    primary.exit(0)


async def _serve(start: StartWorker, primary: ParentLink, inbox: Mailbox[Any]) -> None:
    """Until the primary closes its link, which it also does by dying."""
    (model, *names), config = start.models, start.config
    async with contextlib.AsyncExitStack() as stack:
        frontend, *others = [
            await stack.enter_async_context(open_worker_frontend(start.hub_socket(index)))
            for index in range(len(start.models))
        ]
        stack.push_async_callback((forwarder := Forwarder(start.http_socket)).close)
        forwarded = forwarder.routes(responses=not frontend.config.has_disk)
        extras = dict(zip(names, others, strict=True))
        app = create_worker_app(frontend, config, model, extras, forwarded)
        async with serving(app, config, socket.socket(fileno=start.listener)):
            primary.send(WorkerReady())
            await inbox.receive()
        if not frontend.healthy:  # the primary was killed before it could do this
            shutil.rmtree(start.sockets, ignore_errors=True)


if __name__ == "__main__":
    log_to_stderr()
    keep_torch_out()
    # A service manager signals every process at once, and the primary then stops this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    uvloop.run(main())
