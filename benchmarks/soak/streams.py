"""What a token costs on its way through the scheduler and the frontend, with few streams and many.

The model is as small as can be and the lower tiers are off, so that little else is measured.
"""

import asyncio
import json
import random
import re
import resource
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import uvloop

from benchmarks.soak.findings import Finding
from benchmarks.soak.model import words, write_model
from benchmarks.soak.processes import core_of, cpu_seconds
from tests.support.server import Server

_PATIENCE_SECONDS = 180


class Measurement(NamedTuple):
    tokens_per_second: float
    front_microseconds: float
    core_microseconds: float
    tokens_per_event: float
    most_open: float

    @property
    def microseconds(self) -> float:
        return self.front_microseconds + self.core_microseconds


def run(
    scratch: Path, few: int = 100, many: int = 1000, tokens: int = 1000, rounds: int = 3
) -> Iterator[Finding]:
    """Replies are long, so that the first stream is still flowing when the last one starts."""
    with _serve(scratch, many, tokens) as server:
        _measure(server, many, 16)  # warm-up
        # The sizes take turns, because the machine's speed drifts.
        pairs = [[_measure(server, size, tokens) for size in (few, many)] for _ in range(rounds)]
        for size, results in zip((few, many), zip(*pairs, strict=True), strict=True):
            median = Measurement(*map(statistics.median, zip(*results, strict=True)))
            yield from _describe(size, median, 10_000 if size == many else None)
        ratio = statistics.median(high.microseconds / low.microseconds for low, high in pairs)
        yield Finding(f"CPU per token, {many} streams against {few}", ratio, at_most=1.5)


def run_workers(
    scratch: Path, size: int = 100, tokens: int = 1000, rounds: int = 5
) -> Iterator[Finding]:
    """Servers with more and more HTTP workers take turns."""
    counts = 1, 2, 4
    with ExitStack() as stack:
        servers = [stack.enter_context(_serve(scratch, size, tokens, count)) for count in counts]
        turns = [[_measure(one, size, tokens) for one in servers] for _ in range(1 + rounds)][1:]
    for count, results in zip(counts, zip(*turns, strict=True), strict=True):
        median = Measurement(*map(statistics.median, zip(*results, strict=True)))
        yield Finding(f"{count} workers: tokens/s", median.tokens_per_second)
        yield Finding(f"{count} workers: CPU per token, µs", median.microseconds, at_most=25)
        yield Finding(f"{count} workers: of that in the core, µs", median.core_microseconds)
        yield Finding(f"{count} workers: tokens per event", median.tokens_per_event)


def _serve(scratch: Path, size: int, tokens: int, workers: int = 1) -> Server:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the server inherits it
    return Server(
        write_model(scratch / f"model-{workers}", layers=1, heads=1, head_size=16),
        {"OMP_NUM_THREADS": "1"},
        load_format="dummy",
        device="cpu",
        max_num_seqs=size,
        max_num_batched_tokens=4 * size,
        device_cache_tokens=size * (tokens + 64),
        host_cache=0,
        disk_cache=0,
        api_server_count=workers,
    )


def _describe(size: int, result: Measurement, target: float | None) -> Iterator[Finding]:
    yield Finding(f"{size} streams: most flowing at once", result.most_open, at_least=size)
    yield Finding(f"{size} streams: tokens/s", result.tokens_per_second, at_least=target)
    yield Finding(f"{size} streams: front CPU per token, µs", result.front_microseconds)
    yield Finding(f"{size} streams: core CPU per token, µs", result.core_microseconds)
    yield Finding(f"{size} streams: tokens per event", result.tokens_per_event)


def _measure(server: Server, size: int, tokens: int) -> Measurement:
    """From the first connection to the last byte, so that opening the streams is paid for too."""
    processes = [core_of(server), *(one for one in server.processes if one != core_of(server))]
    before, started = [cpu_seconds(process) for process in processes], time.perf_counter()
    streams = uvloop.run(_stream_all(server.url, size, tokens))
    seconds, total = time.perf_counter() - started, size * tokens
    core, *fronts = (
        1e6 * (cpu_seconds(process) - spent) / total
        for process, spent in zip(processes, before, strict=True)
    )
    events = sum(stream.count_events(tokens) for stream in streams)
    changes = sorted(change for s in streams for change in ((s.began, 1), (s.ended, -1)))
    most_open = max(accumulate(step for _, step in changes))
    return Measurement(total / seconds, sum(fronts), core, total / events, most_open)


class _Stream(asyncio.Protocol):
    """It shares the machine with the server, so it only keeps the bytes, to be read afterwards."""

    def __init__(self) -> None:
        self.began = self.ended = 0.0
        self.closed = asyncio.Event()
        self._received = bytearray()

    def data_received(self, data: bytes) -> None:
        self.began = self.began or time.perf_counter()
        self._received += data

    def connection_lost(self, error: Exception | None) -> None:
        self.ended = time.perf_counter()
        self.closed.set()

    def count_events(self, tokens: int) -> int:
        if not re.search(rb'"completion_tokens":%d\b' % tokens, self._received):
            raise RuntimeError(f"a stream did not give {tokens} tokens: {self._received[-300:]!r}")
        return self._received.count(b'"finish_reason"')


async def _stream_all(url: str, size: int, tokens: int) -> list[_Stream]:
    address, loop, dice = urlsplit(url), asyncio.get_running_loop(), random.Random()
    async with asyncio.timeout(_PATIENCE_SECONDS):
        connections = [
            await loop.create_connection(_Stream, "127.0.0.1", address.port or 80)
            for _ in range(size)
        ]
        for transport, _ in connections:
            transport.write(_request(address.netloc, words(dice, 4), tokens))
        for _, stream in connections:
            await stream.closed.wait()
    return [stream for _, stream in connections]


def _request(host: str, prompt: str, tokens: int) -> bytes:
    fields = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body = json.dumps(fields | {"stream_options": {"include_usage": True}})
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()
