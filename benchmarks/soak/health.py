"""Whether the front stays responsive while it deals with a prompt that is far too long."""

import asyncio
import io
import json
import random
import time

import aiohttp

from benchmarks.soak.findings import Finding
from benchmarks.soak.model import words

_MEGABYTES = 4


async def refuse_a_huge_prompt(url: str) -> list[Finding]:
    body = json.dumps({"prompt": words(random.Random(0), 2500) * 100 * _MEGABYTES}).encode()
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=120)) as session:

        async def time_refusal() -> float:
            started = time.perf_counter()
            async with session.post("/v1/completions", data=io.BytesIO(body)) as reply:
                if "context_length_exceeded" not in (text := await reply.text()):
                    raise RuntimeError(f"the prompt was not refused for its length: {text}")
            return time.perf_counter() - started

        refusal, worst = asyncio.create_task(time_refusal()), 0.0
        while not refusal.done():
            started = time.perf_counter()
            async with session.get("/health", raise_for_status=True) as reply:
                await reply.read()
            worst = max(worst, time.perf_counter() - started)
            await asyncio.sleep(0.002)
    return [
        Finding(f"refusing a prompt of {_MEGABYTES} MB, ms", 1000 * refusal.result()),
        Finding("slowest /health meanwhile, ms", 1000 * worst),
    ]
