"""How replicas ask each other for pages, and how pages cross a socket.

A connection carries one `PageRequest`. Back come an `Offer` and, unless NIXL moves them, its bytes.
Those go directly between the socket and the host arena, on a thread that does not hold the GIL.
"""

import asyncio
import contextlib
import socket
import struct
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import TypeVar

import msgspec

from tiers.page_format import trailer

T = TypeVar("T")

NUMBER = struct.Struct("<I")
DEADLINE = 3.0
"""The seconds that an answer, or a window of pages, may take."""

WAIT = 1.0
"""How long a peer server waits for a page that is being computed, before it answers with none."""

MAX_TRANSFERS = 2
"""How many transfers a client, or a server, runs at once."""

RELAY = "relay"
"""The name of the socket through which a core reaches replicas that may be on other machines."""

Page = tuple[bytes, memoryview]


class _Framed(msgspec.Struct, array_like=True):
    def frame(self) -> bytes:
        body = msgspec.msgpack.encode(self)
        return NUMBER.pack(len(body)) + body


class PageRequest(_Framed):
    replica: int
    keys: list[bytes]
    wait: bool
    """The pages are being computed, so the server should wait for the first."""
    start: int = 0
    """The client has the bytes of each page before this offset."""
    max_early: int = 0
    """Of how many pages it would take the layers that are done, while a step computes the rest."""
    nixl: bool = False
    """It can read the server's memory through NIXL."""


class Lease(msgspec.Struct, array_like=True):
    """Where NIXL finds an offer's bytes, until the server is notified of `name`."""

    name: bytes
    agent: bytes
    addresses: list[int]


class Offer(_Framed):
    """The bytes from the request's `start` to `end`, of each of its first `count` pages."""

    count: int = 0
    end: int = 0
    trailers: list[bytes] = []
    """Of the whole pages, as in a file. Early layers have none, so they prove nothing yet."""
    lease: Lease | None = None


async def read_frame(link: socket.socket, kind: type[T]) -> T:
    (size,) = NUMBER.unpack(await _read(link, NUMBER.size))
    return msgspec.msgpack.decode(await _read(link, size), type=kind)


async def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(link, size - len(data))):
            raise ConnectionError("the other replica hung up")
        data += more
    return data


def trailers_of(pages: Sequence[Page]) -> list[bytes]:
    return [trailer(key, page) for key, page in pages]


def send(link: socket.socket, buffers: Sequence[memoryview]) -> None:
    for buffer in buffers:
        link.sendall(buffer)


def receive(link: socket.socket, buffers: Sequence[memoryview]) -> None:
    for rest in buffers:
        while rest:
            if not (size := link.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other replica stopped in the middle of a page")
            rest = rest[size:]


async def transfer(
    threads: Executor,
    send_or_receive: Callable[[socket.socket, Sequence[memoryview]], None],
    link: socket.socket,
    buffers: Sequence[memoryview],
) -> None:
    """Run on a thread. The deadline cuts the connection, so the thread never outlives this."""

    def cut() -> None:
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)

    loop = asyncio.get_running_loop()
    link.setblocking(True)
    alarm = loop.call_later(DEADLINE, cut)
    try:
        await loop.run_in_executor(threads, send_or_receive, link, buffers)
    finally:
        alarm.cancel()
        cut()


def make_socket_dir(parent: str) -> str:
    """Make a private folder, in /tmp if `parent` is too long for a socket's path of 100 bytes."""
    return tempfile.mkdtemp(prefix="kvtier-", dir=parent if len(parent.encode()) < 70 else "/tmp")


def socket_path(folder: str | None, name: int | str) -> str:
    return f"{folder}/{name}"


def max_pages(window: int) -> int:
    """The most pages in one transfer. All at once, in both directions, fill two host windows."""
    return max(1, window // MAX_TRANSFERS)
