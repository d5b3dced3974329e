"""Timed requests to any OpenAI-compatible server."""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import aiohttp


@dataclass(frozen=True)
class Timing:
    """Seconds from sending a request to its first and last tokens."""

    first: float
    last: float
    usage: dict[str, Any]


def random_prompt(length: int, vocabulary: int) -> list[int]:
    return random.choices(range(vocabulary // 50, vocabulary), k=length)


def decode_rate(url: str, prompt: list[int], tokens: int) -> float:
    """One stream's tokens a second, after the first."""
    (timing,) = complete(url, [prompt], tokens)
    return (tokens - 1) / max(timing.last - timing.first, 1e-9)


def complete(
    url: str, prompts: list[list[int]], tokens: int, models: Sequence[str] = (), **extra: object
) -> list[Timing]:
    """Send all prompts at once, greedy and streamed, for exactly `tokens` each.

    They go to each of `models` in turn, or else to the server's first.
    """

    async def all_of_them() -> list[Timing]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=120)
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
            async with session.get("/v1/models") as reply:
                model = (await reply.json())["data"][0]["id"]
            body: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
            body |= {"stream": True, "stream_options": {"include_usage": True}, **extra}
            pairs = zip(prompts, cycle(models or [model]))
            bodies = [{"prompt": prompt, "model": name} | body for prompt, name in pairs]
            return await asyncio.gather(*(_one(session, each) for each in bodies))

    return asyncio.run(all_of_them())


async def _one(session: aiohttp.ClientSession, body: dict[str, Any]) -> Timing:
    tokens = body["max_tokens"] * body.get("n", 1)
    usage: dict[str, Any] = {}
    started, arrivals = time.perf_counter(), []
    async with session.post("/v1/completions", json=body) as reply:
        if reply.status != 200:
            raise RuntimeError(f"{reply.url} answered {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                usage = event.get("usage") or usage
                if event.get("choices"):
                    arrivals.append(time.perf_counter() - started)
    if usage.get("completion_tokens") != tokens:
        raise ShortReply(f"{reply.url} did not give {tokens} tokens: {usage}")
    return Timing(arrivals[0], arrivals[-1], usage)


class ShortReply(RuntimeError):
    pass
