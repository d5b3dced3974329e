"""JSON and server-sent events over aiohttp."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from engine.errors import EngineError

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 10.0
STALLED_SECONDS = 120.0

_BEYOND_ASCII = re.compile("[^\x00-\x7f]+")


def ascii_json(content: Any) -> bytes:
    """Some clients split lines at U+2028 and its like."""
    data = msgspec.json.encode(content)
    if data.isascii():
        return data
    return _BEYOND_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], data.decode()).encode()


def encoded_list(items: Iterable[Any]) -> msgspec.Raw:
    """Encoded item by item, so that neither the encoder nor the collector holds the GIL long."""
    return msgspec.Raw(b"[%b]" % b",".join(map(ascii_json, items)))


async def off_loop_if(is_heavy: object, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if is_heavy else work()


def json_response(content: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


class EventStream:
    """Nothing is sent until the first event or keep-alive, so an early failure sets the status.

    In a `named` stream, each event's `type` is also its name. `last` is data that ends the stream.
    """

    def __init__(
        self,
        request: web.Request,
        named: bool = False,
        last: bytes = b"",
        keep_alive: bytes = b": keep-alive\n\n",
    ) -> None:
        self._request = request
        self._named, self._last, self._keep_alive = named, last, keep_alive
        self._writes = 0
        self._blocked = False
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )

    async def relay(
        self,
        events: AsyncGenerator[Any, None],
        describe: Callable[[EngineError], Any],
    ) -> web.StreamResponse:
        """Send all `events` or as much as the client stays for.

        An error after the stream has begun becomes the event that `describe` makes.
        """
        with contextlib.suppress(ConnectionResetError):
            try:
                await self._send_all(events)
            except EngineError as error:
                if not self.response.prepared:
                    raise
                await self._write(self._framed(describe(error)))
            if self._last:
                await self._write(b"data: %b\n\n" % self._last)
        return self.response

    async def _send_all(self, events: AsyncGenerator[Any, None]) -> None:
        tending = asyncio.create_task(self._tend())
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    await self._write(self._framed(event))
        finally:
            tending.cancel()

    def _framed(self, event: Any) -> bytes:
        heading = f"event: {event['type']}\n".encode() if self._named else b""
        return b"%bdata: %b\n\n" % (heading, ascii_json(event))

    async def _write(self, data: bytes) -> None:
        self._writes += 1
        if not self.response.prepared:
            await self.response.prepare(self._request)
        self._blocked = True
        await self.response.write(data)
        self._blocked = False

    async def _tend(self) -> None:
        """Keep an idle stream's connection open, and drop one whose client has stopped reading."""
        stalled = 0.0
        with contextlib.suppress(ConnectionResetError):
            while stalled < STALLED_SECONDS:
                writes = self._writes
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                stalled = (
                    stalled + KEEP_ALIVE_SECONDS if self._writes == writes and self._blocked else 0
                )
                if self._writes == writes and not self._blocked:
                    await self._write(self._keep_alive)
            if self._request.transport:
                self._request.transport.abort()
