"""The primary process's part: starting HTTP workers, and replacing those that die."""

import asyncio
import contextlib
import gc
import logging
import socket
import tempfile
from collections.abc import AsyncIterator, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from engine.errors import EngineError
from engine.frontend.primary import PrimaryFrontend
from engine.frontend.workers.hub import WorkerHub
from engine.ipc.child import Child
from engine.ipc.mailbox import Mailbox
from engine.protocol.messages import Closed, Failed
from server.app import create_private_app
from server.config import ServerConfig
from server.http.access import is_admin
from server.http.log import http_logger
from server.workers.messages import FromWorker, StartWorker, WorkerReady

log = logging.getLogger("kvtier")

_RETRY_SECONDS = 1.0
_GC_THRESHOLD = 2000  # the command line had raised it, and garbage would pile up for hours


@contextlib.asynccontextmanager
async def serving_by_workers(
    frontend: PrimaryFrontend,
    extras: Mapping[str, PrimaryFrontend],
    config: ServerConfig,
    listener: socket.socket,
) -> AsyncIterator[None]:
    """Enters once every worker accepts connections. Leaving lets their requests finish."""
    model, hubs = frontend.config.model, [WorkerHub(one) for one in (frontend, *extras.values())]
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-workers-"))
        start = StartWorker(config, listener.fileno(), [model, *extras], folder)
        for index, hub in enumerate(hubs):
            await stack.enter_async_context(hub.listening(start.hub_socket(index)))
        app = create_private_app(frontend, config, model, extras)
        app.middlewares.append(_tell_workers_first(hubs))
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=http_logger(),
            shutdown_timeout=1,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.UnixSite(runner, start.http_socket).start()

        workers = [_Worker(start) for _ in range(config.api_server_count)]
        grace = config.drain_timeout + 1
        stack.push_async_callback(lambda: asyncio.gather(*(one.stop(grace) for one in workers)))
        stack.callback(listener.close)
        for failure in await asyncio.gather(*(w.start() for w in workers), return_exceptions=True):
            if failure:
                raise failure
        for worker in workers:
            stack.callback(asyncio.create_task(worker.keep_running()).cancel)
        gc.collect()
        gc.freeze()  # or each full collection would walk all of transformers
        gc.set_threshold(_GC_THRESHOLD)
        yield


def _tell_workers_first(hubs: list[WorkerHub]) -> Middleware:
    """So that a change holds for the caller's next request, whichever worker takes that."""

    @web.middleware
    async def wait(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await handler(request)
        if is_admin(request.path):
            await asyncio.gather(*(hub.barrier() for hub in hubs))
        return response

    return wait


class _Worker:
    def __init__(self, start: StartWorker) -> None:
        self._start = start
        self._child: Child | None = None

    async def start(self) -> None:
        self._inbox = Mailbox[FromWorker | Closed]()
        self._child = await Child.spawn(
            "server.workers.main", FromWorker, self._inbox, shared=[self._start.listener]
        )
        self._child.send(self._start)
        first, *rest = await self._inbox.receive()
        if not isinstance(first, WorkerReady):
            reason = first.reason if isinstance(first, Failed) else "it exited"
            raise EngineError(f"an HTTP worker did not start: {reason}")
        for message in rest:
            self._inbox.send(message)

    async def keep_running(self) -> None:
        while True:
            await self._inbox.receive()  # a worker that has started says nothing more
            log.error("An HTTP worker has stopped. Starting another.")
            while not await self._restart():
                await asyncio.sleep(_RETRY_SECONDS)
            log.info("The HTTP worker is back")

    async def stop(self, grace: float) -> None:
        if self._child:
            await self._child.stop(grace)

    async def _restart(self) -> bool:
        await self.stop(grace=0)
        try:
            await self.start()
        except (EngineError, OSError) as error:
            log.error("It will be tried again, since %s", error)
            return False
        return True
