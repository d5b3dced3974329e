"""Seeded traces with patterns of reuse that an eviction policy must not lose to LRU on.

Each is sized to press on caches of a few hundred to a few thousand blocks.
"""

import heapq
from collections.abc import Callable, Iterator
from itertools import accumulate, count, cycle, islice
from random import Random

from benchmarks.mooncake import Request

Prompts = Iterator[list[int]]


def _fresh(rng: Random, fewest: int, most: int) -> list[int]:
    return [rng.getrandbits(60) for _ in range(rng.randint(fewest, most))]


def _sessions(rng: Random, session: Callable[[], Prompts], pause: Callable[[], float]) -> Prompts:
    """Interleave sessions. One starts in each unit of time, and pauses between its prompts."""
    waiting: list[tuple[float, int, Prompts]] = []
    for start in count():
        heapq.heappush(waiting, (start + rng.random(), start, session()))
        while waiting and waiting[0][0] < start + 1:
            due, name, prompts = heapq.heappop(waiting)
            if prompt := next(prompts, None):
                yield prompt
                heapq.heappush(waiting, (due + pause(), name, prompts))


def zipf(rng: Random) -> Prompts:
    """One-off questions about documents, a few of which are popular."""
    documents = [_fresh(rng, 2, 20) for _ in range(2000)]
    popularity = list(accumulate(1 / place for place in range(1, len(documents) + 1)))
    while True:
        yield rng.choices(documents, cum_weights=popularity)[0] + _fresh(rng, 1, 2)


def chat(rng: Random) -> Prompts:
    """Conversations under one system prompt. Some users are far more talkative than others."""
    system = _fresh(rng, 2, 2)

    def conversation() -> Prompts:
        prompt, talkative = system + _fresh(rng, 1, 15), 0.9 * rng.random()
        yield prompt
        while rng.random() < talkative:
            yield (prompt := prompt + _fresh(rng, 1, 3))

    return _sessions(rng, conversation, lambda: rng.lognormvariate(4, 1))


def agents(rng: Random) -> Prompts:
    """Tool loops: many quick turns on a growing context, which is then never used again."""
    tools = _fresh(rng, 8, 8)

    def loop() -> Prompts:
        prompt = tools
        for _ in range(rng.randint(5, 25)):
            yield (prompt := prompt + _fresh(rng, 1, 4))

    return _sessions(rng, loop, lambda: rng.expovariate(1 / 2))


def scans(rng: Random) -> Prompts:
    """A hot set, interrupted by bursts of prompts that never return."""
    hot = [_fresh(rng, 4, 12) for _ in range(100)]
    while True:
        yield from rng.choices(hot, k=rng.randint(50, 150))
        yield from (_fresh(rng, 4, 20) for _ in range(rng.randint(50, 150)))


def cyclic(rng: Random) -> Prompts:
    """The same documents, in the same order, over and over."""
    return cycle([_fresh(rng, 4, 12) for _ in range(200)])


def shifting(rng: Random) -> Prompts:
    """A working set that is replaced without warning, so past popularity misleads."""
    while True:
        documents = [_fresh(rng, 4, 12) for _ in range(rng.randint(50, 200))]
        for document in rng.choices(documents, k=rng.randint(400, 1200)):
            yield document + _fresh(rng, 0, 1)


def recency(rng: Random) -> Prompts:
    """Only the time since a prompt's last use says anything of its next: LRU is the best policy."""

    def repeats() -> Prompts:
        prompt = _fresh(rng, 4, 12)
        yield prompt
        while rng.random() < 0.6:
            yield prompt

    return _sessions(rng, repeats, lambda: rng.expovariate(1 / 60))


def twice(rng: Random) -> Prompts:
    """Every prompt is sent exactly twice, so a page that has been hit is worth nothing."""
    return _sessions(rng, lambda: iter([_fresh(rng, 4, 12)] * 2), lambda: rng.expovariate(1 / 100))


def changing(rng: Random) -> Prompts:
    """Workloads that reward opposite policies, taking turns."""
    while True:
        for workload in (zipf, twice, chat, agents):
            yield from islice(workload(rng), 1500)


WORKLOADS = {
    workload.__name__: workload
    for workload in (zipf, chat, agents, scans, cyclic, shifting, recency, twice, changing)
}


def synthesize(workload: str, requests: int, seed: int = 0) -> list[Request]:
    """A trace of one of `WORKLOADS`, arriving at random at about one request a second."""
    rng = Random(seed)
    arrivals = accumulate(rng.expovariate(1 / 1000) for _ in range(requests))
    return list(map(Request, arrivals, WORKLOADS[workload](rng)))
