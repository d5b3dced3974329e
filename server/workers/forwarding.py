"""Passing to the primary process the requests that concern the server as a whole."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from engine.errors import Unavailable
from server.http.bodies import read_bytes

_READS = "/", "/ping", "/health", "/stats", "/metrics", "/openapi.json"
_CHANGES = "/admin/{action:.*}", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
_RESPONSES = "/v1/responses", "/v1/responses/{id}"
_OF_ONE_HOP = frozenset(
    [
        "connection",
        "keep-alive",
        "transfer-encoding",
        "content-length",
        "content-encoding",
        "expect",
        "upgrade",
    ]
)


class Forwarder:
    def __init__(self, primary: Path) -> None:
        connector = aiohttp.UnixConnector(str(primary), force_close=True, limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    def routes(self, responses: bool) -> list[web.RouteDef]:
        """With `responses`, those of the Responses API too, whose store is the primary's memory."""
        others = _CHANGES + _RESPONSES * responses
        reads = [web.get(path, self._forward) for path in _READS]
        return reads + [web.route("*", path, self._forward) for path in others]

    async def close(self) -> None:
        await self._session.close()

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        url = URL(f"http://primary{request.rel_url.raw_path_qs}", encoded=True)
        body, headers = await read_bytes(request), _end_to_end(request.headers)
        try:
            answer = await self._session.request(
                request.method, url, data=body, headers=headers, skip_auto_headers=["Content-Type"]
            )
        except aiohttp.ClientError:
            raise Unavailable("the engine has stopped") from None
        async with answer:
            response = web.StreamResponse(status=answer.status, headers=_end_to_end(answer.headers))
            response.content_length = answer.content_length
            with contextlib.suppress(ConnectionResetError):
                await response.prepare(request)
                async for part in answer.content.iter_any():
                    await response.write(part)
        return response


def _end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict(pair for pair in headers.items() if pair[0].lower() not in _OF_ONE_HOP)
