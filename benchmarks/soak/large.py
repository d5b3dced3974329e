"""Whether the frontend stays responsive, and small, while it deals with one very large request."""

import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.soak import protocols
from benchmarks.soak.findings import Finding
from benchmarks.soak.model import words, write_model
from benchmarks.soak.processes import frontend_of, own_memory
from tests.support.server import Server

_CONTEXT = 131_072
CHAT, COMPLETIONS = protocols.CHAT.route, protocols.COMPLETIONS.route


class Load(NamedTuple):
    name: str
    route: str
    body: dict[str, Any]
    status: int
    most_ms: float | None = None


def loads(scale: float) -> Iterator[Load]:
    """A `scale` below 1 shrinks those that are served."""
    page = words(random.Random(0), 250)

    def chat(content: object) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": content}]}

    def parts(text: str, count: int) -> dict[str, Any]:
        return chat([{"type": "text", "text": text}] * count)

    yield Load("200,000 messages", CHAT, {"messages": chat("a")["messages"] * 200_000}, 400, 1000)
    yield Load("30 MB of tiny parts", CHAT, parts("a", 950_000), 400, 1000)
    yield Load("30 MB of long parts", CHAT, parts(page, 29_000), 400, 1000)
    yield Load("a prompt of 4 MB", COMPLETIONS, {"prompt": page * 4000}, 400, 1000)
    yield Load("15 million token ids", COMPLETIONS, {"prompt": [1] * 15_000_000}, 400, 1000)

    scored = {"prompt": list(range(500)) * max(1, int(4 * scale)), "prompt_logprobs": 20}
    scored |= {"n": max(1, int(16 * scale)), "max_tokens": 1}
    yield Load("prompt logprobs", COMPLETIONS, scored, 200)
    yield Load("prompt logprobs, streamed", COMPLETIONS, scored | {"stream": True}, 200)
    reply = {"logprobs": True, "top_logprobs": 20, "max_tokens": int(1000 * scale), "n": 16}
    yield Load("reply logprobs", CHAT, chat("a") | reply | {"ignore_eos": True}, 200)
    tools = [
        {"function": {"name": f"t{i}", "parameters": {"properties": {f"a{i}": {"type": "string"}}}}}
        for i in range(int(512 * scale))
    ]
    yield Load("hundreds of tools", CHAT, chat("a") | {"tools": tools, "max_tokens": 1}, 200)


def run(scratch: Path, scale: float = 1) -> Iterator[Finding]:
    model = write_model(scratch / "model", layers=1, heads=1, head_size=16, context=_CONTEXT)
    settings = {"load_format": "dummy", "device": "cpu", "host_cache": 0, "disk_cache": 0}
    # One kernel thread leaves a core for the frontend and the clients.
    with Server(model, {"OMP_NUM_THREADS": "1"}, **settings) as server:
        for load in loads(scale):
            yield from _measure(server, load)


def _measure(server: Server, load: Load) -> Iterator[Finding]:
    body, frontend = json.dumps(load.body, separators=(",", ":")).encode(), frontend_of(server)
    before = peak = own_memory(frontend)
    worst = 0.0
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(_timed, server.url + load.route, body)
        while not asking.done():
            worst = max(worst, _timed(f"{server.url}/health")[1])
            peak = max(peak, own_memory(frontend))
            time.sleep(0.002)
    status, seconds = asking.result()
    yield Finding(f"{load.name}: status", status, load.status, load.status)
    yield Finding(f"{load.name}: ms", 1000 * seconds, at_most=load.most_ms)
    yield Finding(f"{load.name}: slowest /health meanwhile, ms", 1000 * worst, at_most=100)
    if load.status != 200:
        yield Finding(f"{load.name}: memory over body", (peak - before) / len(body), at_most=10)


def _timed(url: str, body: bytes | None = None) -> tuple[int, float]:
    started = time.perf_counter()
    try:
        reply = urllib.request.urlopen(url, body, timeout=300)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        while reply.read(1 << 16):
            pass
    return reply.status, time.perf_counter() - started
