"""Serve a model over HTTP."""

import argparse
import asyncio
import logging
import signal
import socket

import uvloop

from engine.config import EngineConfig
from engine.errors import EngineError
from server.app import create_app
from server.cli.extra_models import extra_configs, open_models
from server.cli.flags import add_engine_arguments, engine_config, settings_for
from server.config import ServerConfig, make_server_config
from server.http.accepting import BACKLOG
from server.http.serving import serving, tls_context
from server.metrics.push import pushing_metrics
from server.workers.pool import serving_by_workers

log = logging.getLogger("kvtier")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    add_engine_arguments(parser, ServerConfig)


def run(arguments: argparse.Namespace) -> None:
    config = make_server_config(**settings_for(ServerConfig, arguments))
    engine = engine_config(arguments)
    names = config.served_model_name or [engine.model]
    extras = extra_configs(config.extra_models, engine, names)
    with _bind(config) as listener:  # before the model loads, so that a mistake shows at once
        uvloop.run(_serve(engine, extras, config, listener))


def _bind(config: ServerConfig) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in config.host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((config.host, config.port))
    except OSError as error:
        raise _cannot_listen(config, error) from None
    return listener


def _cannot_listen(config: ServerConfig, error: OSError) -> EngineError:
    return EngineError(f"cannot listen on {config.host} port {config.port}: {error.strerror}")


async def _serve(
    engine: EngineConfig,
    extras: dict[str, EngineConfig],
    config: ServerConfig,
    listener: socket.socket,
) -> None:
    scheme = "https" if tls_context(config) else "http"
    async with open_models(engine, extras) as (frontend, others):
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        if config.api_server_count > 1:
            service = serving_by_workers(frontend, others, config, listener)
        else:
            service = serving(create_app(frontend, config, engine.model, others), config, listener)
        try:
            listener.listen(BACKLOG)
        except OSError as error:
            raise _cannot_listen(config, error) from None
        host, port = (
            f"[{config.host}]" if ":" in config.host else config.host,
            listener.getsockname()[1],
        )
        async with service:
            log.info(
                "Serving %s at %s://%s:%d", ", ".join([engine.model, *others]), scheme, host, port
            )
            with pushing_metrics(frontend, config, port, *others.values()):
                await stop.wait()
            log.info("Stopping")
