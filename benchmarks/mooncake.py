"""Request traces in Mooncake's format: one JSON object a line, in any order."""

from io import StringIO
from pathlib import Path
from typing import Annotated

import msgspec

# The bound is the year 2096 in epoch milliseconds. It catches traces in micro- or nanoseconds.
_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=4e12)]


class TraceError(Exception):
    """A trace cannot be read or replayed. The message says why."""


class Request(msgspec.Struct, frozen=True):
    """One prompt: when it arrived, and an id for each of its blocks of 512 tokens."""

    timestamp: _Milliseconds
    hash_ids: list[int]


def read_trace(path: Path) -> list[Request]:
    """The requests in a file, by time of arrival."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}") from error
    # PowerShell writes UTF-16. Bytes that do not decode are left for the parser to place.
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    requests = []
    lines = StringIO(data.decode(encoding, "replace"), newline=None)
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            requests.append(msgspec.json.decode(line, type=Request))
        except msgspec.DecodeError as error:
            raise TraceError(
                f"{path}, line {number}: {error}. "
                'A line looks like {"timestamp": 1500, "hash_ids": [0, 1, 2]}, in milliseconds.'
            ) from error
    if not any(request.hash_ids for request in requests):
        raise TraceError(f"{path}: the trace holds no blocks")
    return sorted(requests, key=lambda request: request.timestamp)
