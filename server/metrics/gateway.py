"""Sending to a Prometheus push gateway."""

from urllib.parse import quote

import aiohttp
from prometheus_client import CollectorRegistry, generate_latest

_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class Gateway:
    """prometheus-client's own push blocks, and a thread stuck in it would delay the exit."""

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
