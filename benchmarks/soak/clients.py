"""Clients with good and bad manners, and the tally of what they were told."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from benchmarks.soak.catalogue import BAD_REQUESTS, Good

_REQUESTS_PER_SALT = 150


class WrongReply(Exception):
    pass


@dataclass
class Answer:
    """A reply, in a form that is the same whether or not it was streamed."""

    texts: dict[int, str] = field(default_factory=dict)
    logprobs: dict[int, list[float]] = field(default_factory=dict)
    endings: dict[int, str | None] = field(default_factory=dict)
    reuse: dict[str, Any] = field(default_factory=dict, compare=False)

    def add(self, event: dict[str, Any]) -> None:
        if "error" in event:
            raise WrongReply(f"an error in a stream: {event['error']['message']}")
        if usage := event.get("usage"):
            self.reuse = usage["prompt_tokens_details"]
        for choice in event["choices"]:
            index, scores = choice["index"], choice["logprobs"]
            if message := choice.get("message") or choice.get("delta"):
                text, scores = message["content"], [token["logprob"] for token in scores["content"]]
            else:
                text, scores = choice["text"], scores["token_logprobs"]
            self.texts[index] = self.texts.get(index, "") + text
            self.logprobs.setdefault(index, []).extend(scores)
            self.endings[index] = choice["finish_reason"]


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    statuses: Counter[int] = field(default_factory=Counter)
    cached_tokens: Counter[str] = field(default_factory=Counter)
    miss_reasons: Counter[str | None] = field(default_factory=Counter)


class Clients:
    """Each of `read`, `dawdle`, `leave` and `blunder` is one visit, and returns its outcome."""

    def __init__(self, session: aiohttp.ClientSession, dice: random.Random) -> None:
        self.tally = Tally()
        self.kills = 0
        self._session = session
        self._dice = dice
        self._references: list[tuple[Good, Answer]] = []
        self._visits = itertools.count()

    async def take_references(self, requests: list[Good]) -> None:
        """One at a time and with nothing cached, so that each owes nothing to another."""
        for request in requests:
            answer = await self._ask(request, cache_store=False)
            if answer is None:
                raise WrongReply("an idle server answered 429")
            self._references.append((request, answer))

    async def record(self, visit: Coroutine[None, None, str]) -> None:
        try:
            self.tally.outcomes[await visit] += 1
        except Exception as error:  # a reply of the wrong shape can raise anything
            self.tally.faults[f"{type(error).__name__}: {error}"[:200]] += 1

    async def read(self) -> str:
        return await self._check(stream=self._dice.random() < 0.6)

    async def dawdle(self) -> str:
        return await self._check(stream=True, pause=self._dice.uniform(0.5, 3))

    async def leave(self) -> str:
        """Hang up at any moment: queued, loading pages or decoding."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(10 ** self._dice.uniform(-2.5, 0.3)):
                return await self.read()
        return "left"

    async def blunder(self) -> str:
        request = self._dice.choice(BAD_REQUESTS)
        async with self._post(request.route, request.body) as reply:
            if reply.status != request.status or "error" not in await reply.json():
                raise WrongReply(f"{reply.status} for {request.body[:60]!r}")
        return "refused"

    async def _check(self, stream: bool, pause: float = 0) -> str:
        request, reference = self._dice.choice(self._references)
        # A new salt now and then keeps pages being written, and the last two keep them being read.
        salt = next(self._visits) // _REQUESTS_PER_SALT - self._dice.randrange(3)
        kills = self.kills
        answer = await self._ask(request, stream, pause, cache_salt=str(salt))
        if answer is None:
            return "turned away"
        if answer != reference:
            raise WrongReply(f"request {request.body['seed']} differs from its reference")
        self.tally.cached_tokens.update(answer.reuse["cached_tokens_by_tier"])
        self.tally.miss_reasons[answer.reuse["cache_miss_reason"]] += 1
        return "right" if kills == self.kills else "right across a kill"

    async def _ask(
        self, request: Good, stream: bool = False, pause: float = 0, **extra: object
    ) -> Answer | None:
        """None if the server was too busy. A stream is left unread for `pause` now and then."""
        if stream:
            extra |= {"stream": True, "stream_options": {"include_usage": True}}
        answer = Answer()
        async with self._post(request.route, msgspec.json.encode(request.body | extra)) as reply:
            if reply.status == 429 and "Retry-After" in reply.headers:
                await reply.read()
                return None
            if reply.status != 200:
                raise WrongReply(f"{reply.status}: {await reply.text()}")
            if stream:
                async for event in _events(reply, pause):
                    answer.add(event)
            else:
                answer.add(await reply.json())
        return answer

    @contextlib.asynccontextmanager
    async def _post(self, route: str, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/json"}
        async with self._session.post(route, data=body, headers=headers) as reply:
            self.tally.statuses[reply.status] += 1
            yield reply


async def _events(reply: aiohttp.ClientResponse, pause: float) -> AsyncIterator[dict[str, Any]]:
    count, done = 0, False
    async for line in reply.content:
        done |= line == b"data: [DONE]\n"
        if line.startswith(b"data: {"):
            yield msgspec.json.decode(line.removeprefix(b"data: "))
            if pause and count % 32 == 0:
                await _stop_reading(reply, pause)
            count += 1
    if not done:
        raise WrongReply("a stream ended without [DONE]")


async def _stop_reading(reply: aiohttp.ClientResponse, seconds: float) -> None:
    """At the socket, since aiohttp would otherwise go on reading into its own buffer."""
    transport = reply.connection and reply.connection.transport
    if transport:
        transport.pause_reading()
        await asyncio.sleep(seconds)
        transport.resume_reading()
