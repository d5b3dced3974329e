"""Drafting with an MTP or EAGLE head, which runs after every step since states are not cached."""

import asyncio
from collections import deque
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch

from engine.protocol.core_request import CoreRequest
from engine.worker.model_loader import ModelBundle
from engine.worker.model_runner import RunnerConfig
from engine.worker.spec_decode.head import DraftHead
from engine.worker.spec_decode.hidden_states import HiddenStateTap, StepStates
from engine.worker.spec_decode.network_proposer import (
    DraftChunk,
    DraftState,
    NetworkProposer,
    Round,
)
from engine.worker.spec_decode.proposer import DraftContext, KeptTokens
from engine.worker.step import Step

_GREEDY = CoreRequest(temperature=0)

_MAX_UNREAD_STEPS = 4
"""A request gives up the pages that are loading once this many full steps' states wait for them."""


class HeadProposer(NetworkProposer):
    """A slot of its pages stands for one token's hidden state and the token after that.

    A page's key covers only the first of each, so that the head has a page for each that the model
    can hit. Where two requests part, the last slot may thus have seen the other's next token.
    """

    def __init__(self, bundle: ModelBundle, tap: HiddenStateTap, config: RunnerConfig) -> None:
        super().__init__(bundle, config)
        assert isinstance(bundle.model, DraftHead)
        self._head, self._tap = bundle.model, tap
        self._num_unsettled = self._head.num_modules - 1
        """Later modules read drafts in a request's last slots, so those are computed again."""
        self._launched = deque[StepStates]()
        self._observed = deque[tuple[StepStates, KeptTokens]]()
        self._unread: dict[DraftContext, list[tuple[StepStates, int]]] = {}
        """The step and the row of each hidden state that follows a request's computed slots."""
        self._turn = asyncio.Lock()

    def launched(self, step: Step) -> None:
        tapped = self._tap.states[: step.layout.shape.tokens]
        read = StepStates(self._runner.compute, lambda: self._head.read_states(tapped))
        self._launched.append(read)

    def observe(self, runs: Iterable[KeptTokens], seconds: float) -> None:
        runs, states = list(runs), self._launched.popleft()
        super().observe(runs, seconds)
        self._observed.extend((states, run) for run in runs)

    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        async with self._turn:
            self._take_runs()
            await self._wait_for_pages(counts)
            return await self._catch_up(counts)

    def remove_request(self, seq: DraftContext) -> None:
        if seq in self._states:
            self.cache.start(self._finish(seq))

    async def _finish(self, seq: DraftContext) -> None:
        """Compute a finished request's last slots, for the next request that has its tokens."""
        async with self._turn:
            self._take_runs()
        if loading := self._states[seq].loading:
            await loading
        async with self._turn:
            await self._catch_up({seq: 0} if seq.cacheable else {})
            self._unread.pop(seq, None)
            super().remove_request(seq)

    def _take_runs(self) -> None:
        while self._observed:
            states, (seq, start, rows) = self._observed.popleft()
            state, unread = self._states[seq], self._unread.setdefault(seq, [])
            if start > (end := state.origin + state.num_computed + len(unread)):  # after a hit
                self._restart(state, end := start)
                unread.clear()
                state.loading = self.cache.start(self._load_hit(seq, state, start))
            unread += [(states, row) for row in rows[end - start :]]
            if len(unread) > _MAX_UNREAD_STEPS * self._limits.max_tokens:
                state.loading = None

    async def _load_hit(self, seq: DraftContext, state: DraftState, end: int) -> None:
        """The head cannot compute a page that it lacks, so it takes those on both sides of it."""
        count = end // (size := self._limits.page_size)
        pages = await self.cache.load(seq, range(count))
        pages += reversed(await self.cache.load(seq, range(count - 1, len(pages), -1)))
        if state.loading is asyncio.current_task() and end == count * size:
            state.pages, state.num_computed = pages, len(pages) * size
            state.origin -= state.num_computed
        else:
            self.cache.pool.release(pages)

    def _restart(self, state: DraftState, position: int) -> None:
        """From now on the head sees none of the tokens before `position`."""
        self._release(state)
        state.origin = position

    async def _catch_up(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        drafts: dict[DraftContext, list[int]] = {}
        while round_ := self._next_round({s: n for s, n in counts.items() if s not in drafts}):
            drafts |= await self._run_modules(round_, counts)
        return drafts

    def _next_round(self, counts: dict[DraftContext, int]) -> Round:
        """A request that is not in `counts` keeps its last state, to draft from later."""
        round_, budget = Round(), self._limits.max_tokens
        for seq in sorted(self._unread, key=lambda seq: seq not in counts):
            state, unread = self._states[seq], self._unread[seq]
            count, start = min(len(unread) - (seq not in counts), budget), state.num_computed
            do_sample = bool(counts.get(seq)) and count == len(unread) > 0
            if state.is_loading or not (do_sample or count > self._num_unsettled):
                continue
            more = count + counts[seq] - 1 if do_sample else count
            if not self._grow(state, start + more):
                self._restart(state, state.origin + start)
                if not self._grow(state, more):
                    state.origin += count
                    del unread[:count]
                    continue
            chunk = DraftChunk(state.num_computed, [0] * count, state.pages, _GREEDY, do_sample)
            round_.append((seq, chunk))
            budget -= count
            if len(round_) == self._limits.max_sequences:
                break
        return sorted(round_, key=lambda entry: len(entry[1].tokens))

    async def _run_modules(
        self, round_: Round, counts: dict[DraftContext, int]
    ) -> dict[DraftContext, list[int]]:
        """Each module reads the outputs of the one before, and the tokens one further on."""
        drafts = {seq: list[int]() for seq, chunk in round_ if chunk.do_sample}
        self._load_states(round_)
        for module in range(self._head.num_modules):
            if module:
                self._select_states(list(range(sum(len(c.tokens) for _, c in round_))), module)
            round_ = [(s, self._with_tokens(s, c, module, drafts.get(s, []))) for s, c in round_]
            await self._extend(round_, drafts)
        for seq, chunk in round_:
            settled = max(0, len(chunk.tokens) - self._num_unsettled)
            del self._unread[seq][:settled]
            self._advance(seq, chunk.start + settled)
        return await self._draft_remaining(round_, drafts, counts)

    def _with_tokens(
        self, seq: DraftContext, chunk: DraftChunk, module: int, drafts: list[int]
    ) -> DraftChunk:
        """Any token serves where none is known yet, since that slot is not settled."""
        first, count = self._states[seq].origin + chunk.start + 1, len(chunk.tokens)
        known = seq.tokens[first : first + module + count] + drafts + [0] * module
        return chunk._replace(tokens=known[module : module + count])

    def _load_states(self, round_: Round) -> None:
        rows = [row for seq, chunk in round_ for row in self._unread[seq][: len(chunk.tokens)]]
        steps = [(step, [row for _, row in own]) for step, own in groupby(rows, itemgetter(0))]
        firsts = ((self._states[seq].origin + c.start, len(c.tokens)) for seq, c in round_)
        positions = np.concatenate([np.arange(first, first + count) for first, count in firsts])

        def load() -> None:
            parts = [step.tensor.index_select(0, self._upload(own)) for step, own in steps]
            self._head.states[: len(rows)] = torch.cat(parts)
            self._head.positions[: len(rows)], self._head.module = self._upload(positions), 0

        self._runner.compute(load)

    def _select_states(self, rows: list[int], module: int | None = None) -> None:
        def select() -> None:
            head, chosen = self._head, self._upload(rows)
            head.states[: len(rows)] = head.next_states.index_select(0, chosen)
            if module is None:
                head.positions[: len(rows)] = head.positions.index_select(0, chosen) + 1
            else:
                head.module = module

        self._runner.compute(select)

    def _target_token(self, token: int) -> int:
        return self._head.target_token(token)

    def _upload(self, values: list[int] | np.ndarray) -> torch.Tensor:
        return self._device.upload(np.array(values, np.int32))
