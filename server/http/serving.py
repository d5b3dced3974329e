"""Serving an application on a listening socket, and draining it."""

import asyncio
import contextlib
import gc
import socket
import ssl
import sys
from collections.abc import AsyncIterator

from aiohttp import web

from engine.errors import EngineError
from server.config import ServerConfig
from server.http.accepting import BACKLOG, accept_forever
from server.http.log import RequestLog, http_logger

_SHARED_BATCH = 4  # connections that one of several workers takes at once, so that all get some


def tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    if not config.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile)
    except OSError as error:
        raise EngineError(f"cannot load --ssl-certfile and its key: {error}") from None
    return context


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, config: ServerConfig, listener: socket.socket
) -> AsyncIterator[None]:
    """Leaving the block closes `listener`, and gives requests `drain_timeout` to finish."""
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=http_logger() if config.log_requests else None,
        access_log_class=RequestLog,
        logger=http_logger(),
        keepalive_timeout=75,
        shutdown_timeout=config.drain_timeout / 2,  # aiohttp spends it twice
    )
    await runner.setup()
    gc.freeze()  # or each full collection would walk all of transformers
    gc.set_threshold(20_000)  # a step of many streams makes thousands of short-lived objects
    sys.setswitchinterval(0.001)  # so long may a worker thread keep the GIL from the loop
    assert runner.server
    batch = _SHARED_BATCH if config.api_server_count > 1 else BACKLOG
    accepting = asyncio.create_task(
        accept_forever(listener, runner.server, tls_context(config), batch)
    )
    try:
        yield
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        await runner.cleanup()
