"""What the drafters that run a network share: a runner, a small pool of pages, and a record."""

import asyncio
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from engine.executor.device import Device, Stream
from engine.executor.inputs import Limits
from engine.executor.inserts import Inserts
from engine.executor.runner import Runner
from engine.executor.speculation.drafter import Drafter, Odds, Text
from engine.executor.speculation.pace import Costs
from engine.executor.step import Step
from engine.messages import STEPS_IN_FLIGHT, Chunk
from engine.models.adapters.bank import Bank
from engine.models.loader import Loader
from engine.models.model import Model
from tiers.pool import PagePool

_FIRST_ODDS = 0.7

Round = list[tuple[Text, Chunk]]
"""One step of the drafter. Chunks of one token come first."""


class Stage(NamedTuple):
    """Where a network runs."""

    device: Device
    limits: Limits
    page_count: int
    graphs: bool


@dataclass(slots=True)
class Track:
    odds: Odds
    pages: list[int] = field(default_factory=list)
    written: int = 0
    """Slots of `pages` that hold KV of the text itself, and not of drafts."""
    origin: int = 0
    """The text's position that the first slot stands for."""
    drafts: list[int] = field(default_factory=list)
    drafted_at: int = 0


class Understudy(Drafter):
    def __init__(self, model: Model, loader: Loader, stage: Stage) -> None:
        self._model, self._loader = model, loader
        self._device, self._limits, page_count, self._graphs = stage
        self._pool = PagePool(page_count)
        self._odds = Odds(_FIRST_ODDS)
        self._costs = Costs()
        self._tracks: dict[Text, Track] = {}
        self._in_flight = deque[Future[float]]()

    def start(self, compute: Stream) -> None:
        width = self._model.hidden_size
        bank = Bank(self._loader, width, 1)
        extras = bank, Inserts(self._device, width, bank, None)
        self._runner = Runner(
            self._model, self._device, compute, self._limits, self._pool.size, *extras
        )
        self._capture()
        self._runner.warm_up(min(self._device.warm_up_tokens, self._limits.max_tokens))

    def chances(self, text: Text, most: int) -> list[float]:
        room = self._limits.max_model_len - len(text.tokens)
        return [float(self._track(text).odds)] * min(most, room)

    def seconds(self, texts: int) -> float:
        return self._costs(texts)

    def observe(self, kept: list[tuple[Text, Chunk, int]], seconds: float) -> None:
        self._costs.age()
        for text in dict.fromkeys(text for text, _, _ in kept):
            track = self._track(text)
            sequel = text.tokens[track.drafted_at : track.drafted_at + len(track.drafts)]
            hits = sum(takewhile(bool, map(eq, track.drafts, sequel)))
            track.odds.note(hits, min(hits + 1, len(sequel)))
            self._confirm(text, hits)
            track.drafts = []

    def forget(self, text: Text) -> None:
        if track := self._tracks.pop(text, None):
            self._pool.release(track.pages)

    def sleep(self) -> None:
        self._pool.clear()
        self._runner.drop_graphs()
        self._runner.compute(lambda: self._device.release(self._runner.pages)).result()

    def wake(self) -> None:
        self._runner.compute(lambda: self._device.reclaim(self._runner.pages)).result()
        self._capture()

    def _confirm(self, text: Text, hits: int) -> None:
        """So many of the text's latest drafts were right."""

    def _carry(self, rows: list[int]) -> None:
        """The next round goes on from these rows of the last."""

    def _track(self, text: Text) -> Track:
        if text not in self._tracks:
            self._tracks[text] = Track(Odds(self._odds))
        return self._tracks[text]

    def _grow(self, track: Track, tokens: int) -> bool:
        needed = -(-tokens // self._limits.page_size) - len(track.pages)
        if 0 < needed <= self._pool.available:
            track.pages = track.pages + self._pool.allocate(needed)
        return len(track.pages) * self._limits.page_size >= tokens

    def _empty(self, track: Track) -> None:
        self._pool.release(track.pages)
        track.pages, track.written = [], 0

    async def _launch(self, round_: Round) -> Step:
        if len(self._in_flight) == STEPS_IN_FLIGHT:  # its staging buffer is needed
            await asyncio.wrap_future(self._in_flight.popleft())
        step = self._runner.stage([chunk for _, chunk in round_])
        self._in_flight.append(self._runner.run(step))
        return step

    async def _sample(self, round_: Round) -> list[int]:
        """Only a round that is no more than drafting says what drafting costs."""
        started = time.perf_counter()
        step = await self._launch(round_)
        while self._in_flight:
            await asyncio.wrap_future(self._in_flight.popleft())
        if step.staged.samples == len(round_) and step.shape.longest_query <= 2:
            self._costs.observe(len(round_), time.perf_counter() - started)
        return step.staged.results()[0]

    async def _go_on(
        self, round_: Round, tokens: list[int], counts: dict[Text, int]
    ) -> dict[Text, list[int]]:
        """Draft the rest, after a first round that has sampled `tokens`."""
        drafts: dict[Text, list[int]] = {text: [] for text, chunk in round_ if chunk.samples}
        while True:
            sampled, row, rows, following = iter(tokens), -1, [], Round()
            for text, chunk in round_:
                row += len(chunk.tokens)
                if not chunk.samples:
                    continue
                drafts[text].append(token := next(sampled))
                if len(drafts[text]) < counts[text] and token not in text.recipe.end_tokens:
                    start = chunk.start + len(chunk.tokens)
                    following.append(
                        (text, Chunk(0, start, [token], chunk.pages, chunk.recipe, True))
                    )
                    rows.append(row)
            if not following:
                break
            self._carry(rows)
            round_, tokens = following, await self._sample(following)
        for text, each in drafts.items():
            self._tracks[text].drafts, self._tracks[text].drafted_at = each, len(text.tokens)
        return drafts

    def _capture(self) -> None:
        if self._graphs:
            self._runner.capture_graphs()
