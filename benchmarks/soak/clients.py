"""Clients with good and bad manners, and the tally of what they were told."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp.connector import Connection

from benchmarks.soak.catalogue import BAD_REQUESTS, Good
from benchmarks.soak.protocols import Answer, Json, WrongReply

T = TypeVar("T")

_REQUESTS_PER_SALT = 150
_port: ContextVar[int | None] = ContextVar("port", default=None)


class Connector(aiohttp.TCPConnector):
    """Notes the local port of each task's latest connection."""

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        _port.set(None)
        connection = await super().connect(*args, **kwargs)
        if connection.transport:
            _port.set(connection.transport.get_extra_info("sockname")[1])
        return connection


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    statuses: Counter[int] = field(default_factory=Counter)
    right: Counter[str] = field(default_factory=Counter)
    """The replies that equal their reference, by each thing that is true of them."""
    cached_tokens: Counter[str] = field(default_factory=Counter)
    miss_reasons: Counter[str | None] = field(default_factory=Counter)
    remote_tokens: Counter[int] = field(default_factory=Counter)
    """By how often the remote store had returned when their request was sent."""


class Clients:
    """Each of `read`, `dawdle`, `leave` and `blunder` is one visit, and returns its outcome."""

    def __init__(self, session: aiohttp.ClientSession, dice: random.Random) -> None:
        self.tally = Tally()
        self.core_kills = self.store_returns = 0
        self.doomed_ports: set[int] = set()
        """Those of the connections that the last worker to be killed had. No other may break."""
        self._session = session
        self._dice = dice
        self._references: list[tuple[Good, list[Answer]]] = []
        self._visits = itertools.count()

    async def take_references(self, requests: list[Good]) -> None:
        """One at a time and each with a salt of its own, so that each owes nothing to another."""
        for number, request in enumerate(requests):
            answers, salt = list[Answer](), {"cache_salt": f"reference {number}"}
            for _ in request.turns:
                if not (answer := await self._ask(request, answers, salt)):
                    raise WrongReply("an idle server answered 429")
                answers.append(answer)
            self._references.append((request, answers))

    async def record(self, visit: Coroutine[None, None, str]) -> None:
        try:
            outcome = await visit
        except Exception as error:  # a reply of the wrong shape can raise anything
            self.tally.faults[f"{type(error).__name__}: {error}"[:200]] += 1
        else:
            self.tally.outcomes[outcome] += 1

    async def read(self) -> str:
        return await self._converse(stream=self._dice.random() < 0.6)

    async def dawdle(self) -> str:
        return await self._converse(stream=True, pause=self._dice.uniform(0.5, 3))

    async def leave(self) -> str:
        """Hang up at any moment: queued, loading pages or decoding."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(10 ** self._dice.uniform(-2.5, 0.3)):
                return await self.read()
        return "left"

    async def blunder(self) -> str:
        request = self._dice.choice(BAD_REQUESTS)

        async def ask() -> str:
            async with self._post(request.route, request.body) as reply:
                if reply.status != request.status or "error" not in await reply.json():
                    raise WrongReply(f"{reply.status} for {request.body[:60]!r}")
            return "refused"

        return (await self._retrying(ask))[0]

    async def _converse(self, stream: bool, pause: float = 0) -> str:
        request, references = self._dice.choice(self._references)
        # A new salt now and then keeps pages being written, and the last two keep them being read.
        salt = next(self._visits) // _REQUESTS_PER_SALT - self._dice.randrange(3)
        earlier: list[Answer] = []

        async def ask() -> Answer | None:
            return await self._ask(request, earlier, {"cache_salt": str(salt)}, stream, pause)

        for reference in references:
            kills, returns = self.core_kills, self.store_returns
            answer, retried = await self._retrying(ask)
            while answer is None and retried:  # it is owed a reply, so it waits for its turn
                await asyncio.sleep(self._dice.random())
                answer, _ = await self._retrying(ask)
            if answer is None:
                return "turned away"
            kind = f"{request.protocol.name}, {'streamed' if stream else 'whole'}"
            if answer != reference:
                raise WrongReply(f"request {request.settings} ({kind}) differs from its reference")
            facts = {
                kind: True,
                "continued": bool(earlier),
                "across a kill": kills != self.core_kills,
                "retried": retried,
            }
            self.tally.right.update(["all", *(fact for fact, holds in facts.items() if holds)])
            self.tally.cached_tokens.update(
                by_tier := answer.reuse.get("cached_tokens_by_tier", {})
            )
            self.tally.remote_tokens[returns] += by_tier.get("remote", 0)
            self.tally.miss_reasons[answer.reuse.get("cache_miss_reason")] += 1
            earlier.append(answer)
        return "right"

    async def _retrying(self, ask: Callable[[], Awaitable[T]]) -> tuple[T, bool]:
        """Also says whether it had to ask again, which only a killed worker's client may."""
        retried = False
        while True:
            try:
                return await ask(), retried
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                if _port.get() not in self.doomed_ports:
                    raise
                self.doomed_ports -= {_port.get()}
                retried = True

    async def _ask(
        self,
        request: Good,
        earlier: list[Answer],
        settings: Json,
        stream: bool = False,
        pause: float = 0,
    ) -> Answer | None:
        """The turn after `earlier`, or None if the server was too busy.

        A stream is left unread for `pause` now and then.
        """
        protocol, settings, answer = request.protocol, request.settings | settings, Answer()
        if earlier:
            settings["previous_response_id"] = earlier[-1].response_id
        text = request.turns[len(earlier)]
        route, body = protocol.request(text, request.max_tokens, settings, stream)
        async with self._post(route, msgspec.json.encode(body)) as reply:
            if reply.status == 429 and "Retry-After" in reply.headers:
                await reply.read()
                return None
            if reply.status != 200:
                raise WrongReply(f"{reply.status}: {await reply.text()}")
            if stream:
                async for event in _events(reply, pause, protocol.last_line):
                    protocol.read_event(event, answer)
            else:
                protocol.read_whole(await reply.json(), answer)
        return answer

    @contextlib.asynccontextmanager
    async def _post(self, route: str, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/json"}
        async with self._session.post(route, data=body, headers=headers) as reply:
            self.tally.statuses[reply.status] += 1
            yield reply


async def _events(
    reply: aiohttp.ClientResponse, pause: float, last_line: bytes | None
) -> AsyncIterator[Json]:
    count, done = 0, last_line is None
    async for line in reply.content:
        done |= line == last_line
        if line.startswith(b"data: {"):
            if "error" in (event := msgspec.json.decode(line.removeprefix(b"data: "))):
                raise WrongReply(f"an error in a stream: {event['error']}")
            yield event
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
