"""How messages travel, within a process and between two."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import msgspec

from engine.protocol.messages import Closed

M = TypeVar("M")
M_contra = TypeVar("M_contra", contravariant=True)

_LENGTH = struct.Struct("<I")


class Address(Protocol[M_contra]):
    def send(self, message: M_contra) -> None:
        """Deliver a message, after those sent before it. Never waits."""


class Handler(NamedTuple):
    """An address that is a function, called with each message."""

    send: Callable[[Any], None]


class Mailbox(Generic[M]):
    """An address in this process, read by one actor."""

    def __init__(self) -> None:
        self._messages: list[M] = []
        self._waiter: asyncio.Future[None] | None = None

    def send(self, message: M) -> None:
        self._messages.append(message)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def receive(self) -> list[M]:
        """Wait for a message, and take all that have come."""
        if not self._messages:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.take()

    async def receive_within(self, seconds: float) -> list[M]:
        """As `receive`, but empty if nothing comes in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self.receive()
        return self.take()

    def take(self) -> list[M]:
        messages, self._messages = self._messages, []
        return messages


class Link(asyncio.Protocol):
    """The address of another process. What it sends, of type `incoming`, goes to `inbox`."""

    _transport: asyncio.Transport

    def __init__(self, incoming: Any, inbox: Address[Any]) -> None:
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._inbox = inbox
        self._buffer = bytearray()

    async def connect(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        if not self._transport.is_closing():
            self._transport.write(_LENGTH.pack(len(body)) + body)

    def close(self) -> None:
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            self._inbox.send(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]

    def connection_lost(self, error: Exception | None) -> None:
        self._inbox.send(Closed())
