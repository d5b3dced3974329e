"""JSON and server-sent events over aiohttp. Internal."""

import json
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from engine.errors import InvalidRequest
from engine.validation import refusal

T = TypeVar("T")


async def read_body(request: web.Request, kind: type[T]) -> T:
    """The request's JSON as a `kind`. A field that is null counts as absent."""
    body = (await request.read()).removeprefix(b"\xef\xbb\xbf")
    try:
        content = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if isinstance(content, dict):
        content = {name: value for name, value in content.items() if value is not None}
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise refusal(error) from None


def json_response(content: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


class EventStream:
    """Nothing is sent until the first event, so an early failure can still set the status."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )

    async def send(self, event: Any) -> None:
        data = msgspec.json.encode(event)
        if not data.isascii():  # some clients split lines at U+2028 and its like
            data = json.dumps(msgspec.to_builtins(event), separators=(",", ":")).encode()
        await self.send_raw(data)

    async def send_raw(self, data: bytes) -> None:
        if not self.response.prepared:
            await self.response.prepare(self._request)
        await self.response.write(b"data: %b\n\n" % data)
