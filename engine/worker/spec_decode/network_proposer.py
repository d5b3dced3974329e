"""The base of the draft model's and the heads' proposers: a model runner, pages and draft state."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from torch import Tensor

from engine.models.checkpoint import joint_digest
from engine.protocol.chunk import Chunk
from engine.protocol.core_request import CoreRequest
from engine.protocol.messages import STEPS_IN_FLIGHT, StepPlan
from engine.worker import sleep_mode
from engine.worker.devices.device import Stream
from engine.worker.model_loader import ModelBundle
from engine.worker.model_runner import ModelRunner, RunnerConfig
from engine.worker.spec_decode.draft_cache import DraftCache
from engine.worker.spec_decode.draft_length import StepCosts
from engine.worker.spec_decode.proposer import AcceptanceRate, DraftContext, KeptTokens, Proposer
from engine.worker.step import Step
from engine.worker.warmup import warm_up
from tiers.keys import KEY_BYTES, root_key

PRIOR_RATE = 0.7

MAX_PAGE_WAIT = 0.05
"""The seconds that a step waits for the drafter's pages of a hit, once. Then it goes undrafted."""


class DraftChunk(NamedTuple):
    start: int
    tokens: list[int]
    pages: list[int]
    core_request: CoreRequest
    do_sample: bool


Round = list[tuple[DraftContext, DraftChunk]]
"""One step of the draft model. Chunks of one token come first."""


@dataclass(slots=True)
class DraftState:
    acceptance_rate: AcceptanceRate
    pages: list[int] = field(default_factory=list)
    num_computed: int = 0
    """How many slots of `pages` hold KV of accepted tokens, and not of drafts."""
    origin: int = 0
    """How many of the request's tokens have no slot. Later ones lie that much earlier."""
    drafts: list[int] = field(default_factory=list)
    drafted_at: int = 0
    loading: asyncio.Task[None] | None = None
    """It brings the request's pages from the tiers."""
    has_waited: bool = False

    @property
    def is_loading(self) -> bool:
        return self.loading is not None and not self.loading.done()

    def score(self, tokens: list[int]) -> int:
        """Record how many of the latest drafts the request went on with, and return that."""
        actual = tokens[self.drafted_at : self.drafted_at + len(self.drafts)]
        hits = sum(takewhile(bool, map(eq, self.drafts, actual)))
        self.acceptance_rate.record(hits, min(hits + 1, len(actual)))
        return hits


class NetworkProposer(Proposer):
    reads_target = True
    """Its pages depend on the served model's weights too."""
    caches_pages = True

    def __init__(self, bundle: ModelBundle, config: RunnerConfig) -> None:
        self._bundle, self._config = bundle, config
        self._device, self._limits = config.device, config.limits
        self.cache = DraftCache(config.page_count, config.limits.page_size)
        self._pool = self.cache.pool
        self._acceptance_rate = AcceptanceRate(PRIOR_RATE)
        self._costs = StepCosts()
        self._states: dict[DraftContext, DraftState] = {}
        self._in_flight = deque[Future[float]]()

    def start(self, compute: Stream) -> None:
        runner = ModelRunner(self._bundle, self._config, compute)
        self._runner = warm_up(runner, self._device.warm_up_tokens)

    def attach(self, target: ModelRunner, root: Callable[[], bytes]) -> None:
        fields = self._bundle.identity(self._limits.page_size)
        fields["drafter"] = joint_digest(self._bundle.loader.checkpoint.digests())

        def own_root() -> bytes:
            theirs = root() if self.reads_target else b""
            return root_key(fields | {"target": theirs[:KEY_BYTES].hex()}) + theirs[KEY_BYTES:]

        self.cache.root = self._root = cache(own_root)

    @property
    def pages(self) -> Tensor:
        return self._runner.pages

    def acceptance_probs(self, seq: DraftContext, most: int) -> list[float]:
        room = self._limits.max_model_len - len(seq.tokens)
        return [float(self._state_of(seq).acceptance_rate)] * min(most, room)

    def seconds(self, batch_size: int) -> float:
        return self._costs(batch_size)

    def observe(self, runs: Iterable[KeptTokens], seconds: float) -> None:
        self._costs.age()
        for seq, _, _ in runs:
            state = self._state_of(seq)
            self._confirm(seq, state.score(seq.tokens))
            state.drafts = []

    def remove_request(self, seq: DraftContext) -> None:
        if state := self._states.pop(seq, None):
            self._release(state)

    def clear(self) -> None:
        for seq in self._states:  # some have finished, and are no longer the speculator's
            seq.erased = True
        self.cache.clear()

    async def drain(self) -> None:
        await self.cache.drain()
        self._root.cache_clear()

    def sleep(self) -> None:
        self._pool.clear()
        self._runner.compute(lambda: sleep_mode.release(self._runner)).result()

    def wake(self) -> None:
        self._runner.compute(lambda: sleep_mode.reclaim(self._runner)).result()
        self._runner.capture_graphs()

    def _confirm(self, seq: DraftContext, hits: int) -> None:
        """The first `hits` of the request's latest drafts were accepted."""

    def _select_states(self, rows: list[int]) -> None:
        """The next round continues from these rows of the last one."""

    def _target_token(self, token: int) -> int:
        return token

    def _chunk(self, index: int, seq: DraftContext, chunk: DraftChunk) -> Chunk:
        return Chunk(0, index, *chunk)

    def _state_of(self, seq: DraftContext) -> DraftState:
        if seq not in self._states:
            self._states[seq] = DraftState(AcceptanceRate(self._acceptance_rate))
        return self._states[seq]

    def _grow(self, state: DraftState, tokens: int) -> bool:
        needed = -(-tokens // self._limits.page_size) - len(state.pages)
        if 0 < needed <= self._pool.available:
            state.pages = state.pages + self._pool.allocate(needed)
        return len(state.pages) * self._limits.page_size >= tokens

    def _release(self, state: DraftState) -> None:
        self._pool.release(state.pages)
        state.pages, state.num_computed, state.drafts, state.loading = [], 0, [], None

    def _advance(self, seq: DraftContext, num_computed: int) -> None:
        """Publish the pages that this fills, unless they straddle the request's own."""
        state, size = self._states[seq], self._limits.page_size
        skipped, offset = divmod(state.origin, size)
        filled = range(state.num_computed // size, num_computed // size)
        if not offset:
            self.cache.publish(seq, {skipped + index: state.pages[index] for index in filled})
        state.num_computed = num_computed

    async def _wait_for_pages(self, seqs: Iterable[DraftContext]) -> None:
        states = [self._states[seq] for seq in seqs]
        if loads := [s.loading for s in states if s.loading and not s.has_waited]:
            await asyncio.wait(loads, timeout=MAX_PAGE_WAIT)
        for state in states:
            state.has_waited = state.loading is not None

    async def _launch(self, round_: Round) -> Step:
        if len(self._in_flight) == STEPS_IN_FLIGHT:  # its staging buffer is needed
            await asyncio.wrap_future(self._in_flight.popleft())
        plan = StepPlan([], [self._chunk(index, *entry) for index, entry in enumerate(round_)])
        self._runner.requests.update(plan)
        step = self._runner.stage(plan, {})
        self.cache.last_step = self._runner.run(step)
        self._in_flight.append(self.cache.last_step)
        return step

    async def _end_steps(self) -> None:
        while self._in_flight:
            await asyncio.wrap_future(self._in_flight.popleft())

    async def _extend(self, round_: Round, drafts: dict[DraftContext, list[int]]) -> None:
        """Run a round, and add a token to the `drafts` of each request that samples in it.

        It is timed only if it has no prefill, which would distort the estimate.
        """
        started = time.perf_counter()
        step = await self._launch(round_)
        if not (sampling := [seq for seq, chunk in round_ if chunk.do_sample]):
            return
        await self._end_steps()
        if all(chunk.do_sample and len(chunk.tokens) <= 2 for _, chunk in round_):
            self._costs.observe(len(round_), time.perf_counter() - started)
        for seq, token in zip(sampling, step.finish(0).sampled, strict=True):
            drafts[seq].append(self._target_token(token.token_id))

    async def _draft_remaining(
        self, round_: Round, drafts: dict[DraftContext, list[int]], counts: dict[DraftContext, int]
    ) -> dict[DraftContext, list[int]]:
        """Draft the rest, after a round that has sampled the last of `drafts`."""
        while True:
            row, rows, following = -1, [], Round()
            for seq, chunk in round_:
                row += len(chunk.tokens)
                if not chunk.do_sample:
                    continue
                token = drafts[seq][-1]
                if len(drafts[seq]) < counts[seq] and token not in seq.core_request.end_tokens:
                    start = chunk.start + len(chunk.tokens)
                    after = DraftChunk(start, [token], chunk.pages, chunk.core_request, True)
                    following.append((seq, after))
                    rows.append(row)
            if not following:
                break
            self._select_states(rows)
            await self._extend(round_ := following, drafts)
        for seq, each in drafts.items():
            del each[counts[seq] :]
            self._states[seq].drafts, self._states[seq].drafted_at = (each, len(seq.tokens))
        return drafts
