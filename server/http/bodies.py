"""Reading a request's body, within limits that keep the event loop free."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from engine.errors import InvalidRequest
from engine.validation import refusal
from server.http.notices import note_ignored
from server.http.unknown_fields import drop_unknown

T = TypeVar("T")

# Decoding holds the GIL, and a small object takes some 200 bytes, so they are counted first.
MAX_CONTAINERS = 100_000
MAX_VALUES = 2_000_000

_SMALL = 64 << 10
_BLOCK = 1 << 20


class NoFields(msgspec.Struct, forbid_unknown_fields=True):
    pass


async def read_body(request: web.Request, kind: type[T]) -> T:
    return await read_with(request, lambda content: convert_body(content, kind))


async def read_with(request: web.Request, convert: Callable[[Any], T]) -> T:
    data = await read_bytes(request)
    if len(data) <= _SMALL:
        return convert(decode_json(data))
    return await asyncio.to_thread(lambda: convert(decode_json(data)))


async def read_command(request: web.Request, kind: type[T]) -> T:
    """For a route that changes the server, and so may ignore nothing. No body is an empty one."""
    for name in request.query:
        raise InvalidRequest(f"this route takes no query, such as {name[:64]!r}", name[:64])
    content = decode_json(await read_bytes(request) or b"{}")
    return _convert(content, kind, nullable=kind.__struct_fields__)  # type: ignore[attr-defined]


async def read_bytes(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.RequestPayloadError:
        raise InvalidRequest("the body is not encoded as its headers say") from None


def decode_json(data: bytes) -> Any:
    check_counts(data)
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def convert_body(content: Any, kind: type[T], path: str = "") -> T:
    """Decoded JSON as a `kind`, less its unknown fields. `path` is its place in the body."""
    note_ignored(drop_unknown(content, kind, path))
    return _convert(content, kind)


def _convert(content: Any, kind: type[T], nullable: tuple[str, ...] | None = None) -> T:
    """A null counts as absent. A number may be written `4.0` or `"4"`, as scripts write them."""
    if isinstance(content, dict):
        droppable = content if nullable is None else nullable
        content = {k: v for k, v in content.items() if v is not None or k not in droppable}
    try:
        return msgspec.convert(content, kind, str_keys=True, strict=False)
    except msgspec.ValidationError as error:
        raise refusal(error) from None


def check_counts(data: bytes) -> None:
    """Refuse JSON with too many parts, by its punctuation outside strings."""
    if len(data) <= MAX_CONTAINERS:
        return
    if len(data) <= MAX_VALUES and data.count(b"{") + data.count(b"[") <= MAX_CONTAINERS:
        return
    containers = commas = 0
    in_string, carried = False, b""
    for start in range(0, len(data), _BLOCK):
        text = (carried + data[start : start + _BLOCK]).replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" if text.endswith(b"\\") else b""
        block = np.frombuffer(text + b" ", np.uint8)
        quoted = np.logical_xor.accumulate(block == ord('"')) ^ in_string
        syntax, in_string = block[~quoted].tobytes(), bool(quoted[-1])
        containers += syntax.count(b"{") + syntax.count(b"[")
        commas += syntax.count(b",")
        if containers > MAX_CONTAINERS:
            message = f"the body has over {MAX_CONTAINERS:,} objects and arrays, such as messages"
            raise InvalidRequest(message, code="context_length_exceeded")
        if commas > MAX_VALUES:
            raise InvalidRequest(f"the body has over {MAX_VALUES:,} values")
