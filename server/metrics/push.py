"""Pushing metrics at intervals, to the receivers that the settings name."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from typing import Protocol
from urllib.parse import quote

import aiohttp
from prometheus_client import CollectorRegistry, generate_latest

from engine.frontend.primary import PrimaryFrontend
from server.config import ServerConfig
from server.metrics.reading import read_metrics
from server.metrics.statsd import StatsD

log = logging.getLogger("kvtier")

SEND_SECONDS = 10.0
_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class Receiver(Protocol):
    name: str

    async def send(self, metrics: CollectorRegistry) -> None:
        """Raises OSError if they did not arrive."""


class Gateway:
    """Pushes with aiohttp. prometheus-client's own push blocks, which could delay the exit."""

    name = "the Prometheus gateway"

    def __init__(self, url: str, instance: str) -> None:
        self._url = f"{url.rstrip('/')}/metrics/job/kvtier/instance/{quote(instance, safe=':')}"

    async def send(self, metrics: CollectorRegistry) -> None:
        body = generate_latest(metrics)
        try:
            async with aiohttp.request("PUT", self._url, data=body, headers=_HEADERS) as reply:
                if not reply.ok:
                    raise OSError(f"it answered {reply.status}")
        except aiohttp.ClientOSError:
            raise
        except (aiohttp.ClientError, ValueError) as error:
            raise OSError(type(error).__name__) from None  # its text may have the URL's password


@contextlib.contextmanager
def pushing_metrics(
    frontend: PrimaryFrontend, config: ServerConfig, port: int, *others: PrimaryFrontend
) -> Iterator[None]:
    """Push metrics during the block. Each receiver has its own task, so none delays another."""
    receivers: list[Receiver] = []
    if config.prometheus_gateway:
        receivers.append(Gateway(config.prometheus_gateway, f"{socket.gethostname()}:{port}"))
    if config.statsd:
        receivers.append(StatsD(config.statsd))
    with contextlib.ExitStack() as stack:
        for receiver in receivers:
            task = asyncio.create_task(_push([frontend, *others], receiver, config.push_interval))
            stack.callback(task.cancel)
        yield


async def _push(frontends: list[PrimaryFrontend], receiver: Receiver, interval: float) -> None:
    name, failing = receiver.name, False
    while True:
        metrics = await read_metrics(*frontends)
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await receiver.send(metrics)
        except (OSError, UnicodeError) as error:  # the second is of a malformed host name
            if not failing:
                reason = str(error) or "no answer"
                log.warning("Metrics do not reach %s, and will be retried: %s", name, reason)
            failing = True
        else:
            if failing:
                log.info("Metrics reach %s again", name)
            failing = False
        await asyncio.sleep(interval)
