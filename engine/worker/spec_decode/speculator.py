"""Choosing the draft tokens of each step.

A draft is accepted if it equals the token sampled in its place. Sampling depends only on the seed
and the position, so the output is the same as without speculation.
"""

import time
from collections import deque
from collections.abc import Awaitable, Iterator
from itertools import accumulate, groupby, takewhile
from operator import mul

from engine.protocol.messages import StepPlan, StepResult, Submit
from engine.structured_output.guessing import Guesser
from engine.worker.batch_layout import Drafts
from engine.worker.model_runner import ModelRunner
from engine.worker.spec_decode.draft_length import DraftLengthPolicy
from engine.worker.spec_decode.grammar import GrammarProposer
from engine.worker.spec_decode.prediction import PredictionProposer
from engine.worker.spec_decode.proposer import MAX_DRAFT_TOKENS, DraftContext, KeptTokens, Proposer
from engine.worker.state_slots import MAX_STATE_DRAFTS
from engine.worker.step import Step

_PATIENCE = 6
"""The steps for which drafts are still expected after the last that promised any."""

_MAX_DECODES = 64
"""With more, a step is no longer bound by reading the weights, so drafts are not even sought."""

_LOOKAHEAD = 2 * MAX_DRAFT_TOKENS + 1
"""Room for the drafts of two steps, and for the token that follows them."""


class SpeculatorBase:
    """What the executor calls. As it stands, it drafts nothing."""

    def add_request(self, submit: Submit) -> None:
        """Start to track a request."""

    def add_grammar(self, request_id: int, guesser: Guesser) -> None:
        """A request's grammar has loaded."""

    def remove_request(self, request_id: int) -> None:
        """The request has finished."""

    def clear(self) -> None:
        """The cache is being emptied."""

    async def drain(self) -> None:
        """End all background work, before a command."""

    async def draft(self, plan: StepPlan, last_report: Awaitable[None] | None) -> Drafts:
        """`last_report` ends once the step before has been observed."""
        return {}

    def launched(self, step: Step) -> None:
        """Call this before anything else is queued."""

    def observe(self, step: Step, result: StepResult) -> None:
        """Take in a step's tokens, and set `result.num_lookahead_tokens`."""


class Speculator(SpeculatorBase):
    """Either it drafts past the step in flight, or it waits for that step while drafts pay.

    With pp it need do neither, since no step in flight has a token of a request that decodes.
    """

    def __init__(self, proposer: Proposer, runner: ModelRunner) -> None:
        self._proposer, self._requests = proposer, runner.requests
        self._grammars = GrammarProposer()
        self._proposers = proposer, PredictionProposer(), self._grammars
        self._chosen: dict[DraftContext, Proposer] = {}
        self._max_rows = min(runner.limits.max_sequences, runner.limits.max_tokens)
        self._state_slots = runner.state_slots  # whose slots depend on what was accepted
        self._can_overlap = proposer.drafts_ahead and runner.device.overlaps_drafts
        self._can_overlap &= self._state_slots is None
        self._is_pipelined = not runner.loader.shard.is_first_stage
        self._draft_length = DraftLengthPolicy(proposer.seconds)
        self._by_id: dict[int, DraftContext] = {}
        self._by_index: dict[int, DraftContext] = {}
        self._in_flight = deque[Step]()
        self._patience = 0
        self._ended = self._drafting_seconds = 0.0

    def add_request(self, submit: Submit) -> None:
        request, tokens = submit.core_request, submit.prompt + submit.output
        max_length = len(submit.prompt) + request.max_tokens
        self._by_id[submit.request_id] = DraftContext(request, tokens, max_length)

    def add_grammar(self, request_id: int, guesser: Guesser) -> None:
        self._grammars.add_request(self._by_id[request_id], guesser)

    def remove_request(self, request_id: int) -> None:
        gone = self._by_id.pop(request_id)
        self._chosen.pop(gone, None)
        for proposer in self._proposers:
            proposer.remove_request(gone)
        self._by_index = {index: seq for index, seq in self._by_index.items() if seq is not gone}

    def clear(self) -> None:
        for seq in self._by_id.values():
            seq.erased = True
        self._proposer.clear()

    async def drain(self) -> None:
        await self._proposer.drain()

    async def draft(self, plan: StepPlan, last_report: Awaitable[None] | None) -> Drafts:
        self._by_index |= {c.request_index: self._by_id[c.request_id] for c in plan.chunks}
        if self._patience and last_report and self._waits:
            await last_report
        counts = {}
        if len(plan.decodes) <= _MAX_DECODES and self._can_draft_now():
            rows = len(plan.decodes) + sum(len(chunk.tokens) for chunk in plan.chunks)
            counts = self._allocate(self._most_drafts(plan.decodes), rows)
        started, drafts = time.perf_counter(), dict[DraftContext, list[int]]()
        for proposer in self._proposers:
            own = {seq: count for seq, count in counts.items() if self._chosen[seq] is proposer}
            drafts |= await proposer.draft(own)
        self._drafting_seconds = time.perf_counter() - started
        if not drafts:
            return {}
        self._patience = _PATIENCE
        seqs = ((index, self._by_index[index]) for index in plan.decodes)
        return {index: useful for index, seq in seqs if (useful := _before_end(seq, drafts))}

    def launched(self, step: Step) -> None:
        self._in_flight.append(step)
        self._proposer.launched(step)

    def observe(self, step: Step, result: StepResult) -> None:
        self._in_flight.popleft()
        indices = step.layout.request_indices[step.kept_rows].tolist()
        for index, token in zip(indices, result.sampled, strict=True):
            self._by_index[index].tokens.append(token.token_id)
        self._proposer.observe(self._runs(step, indices), result.seconds)
        self._observe_times(step, result)
        self._patience = max(0, self._patience - 1)
        if not (self._overlaps or self._patience) and self._would_draft(step, indices):
            self._patience = _PATIENCE
        result.num_lookahead_tokens = _LOOKAHEAD if self._patience else 0

    @property
    def _overlaps(self) -> bool:
        return self._can_overlap and not self._grammars.active

    @property
    def _waits(self) -> bool:
        return not (self._overlaps or self._is_pipelined)

    def _can_draft_now(self) -> bool:
        """The spare slots of recurrent state serve one step's drafts at a time."""
        if self._waits:
            return not self._in_flight
        return not (self._state_slots and any(step.layout.drafts for step in self._in_flight))

    def _most_drafts(self, decodes: list[int]) -> dict[DraftContext, int]:
        """Even if every draft is accepted, this step's token and the next step's must fit."""
        last, most = self._in_flight[-1].layout if self._in_flight else None, {}
        sampling = set(last.request_indices.tolist()) if last else set()
        for index in decodes:
            seq = self._by_index[index]
            seq.in_flight = last.drafts.get(index, []) if last and index in sampling else None
            if seq.in_flight is not None or seq.tokens[-1] not in seq.core_request.end_tokens:
                room = self._requests.room(index) - len(seq.in_flight or ()) - 2
                if self._state_slots:
                    room = min(room, self._state_slots.max_drafts(index))
                most[seq] = min(room, MAX_DRAFT_TOKENS)
        return most

    def _would_draft(self, step: Step, indices: list[int]) -> bool:
        """Whether drafts would pay in a next step that is like this one."""
        seqs = {self._by_index[index] for index in indices}
        rows = len(seqs) + sum(len(c.tokens) for c in step.layout.plan.chunks if not c.do_sample)
        most = {seq: min(MAX_DRAFT_TOKENS, seq.max_length - len(seq.tokens) - 2) for seq in seqs}
        return len(seqs) <= _MAX_DECODES and bool(self._allocate(most, rows))

    def _allocate(self, most: dict[DraftContext, int], rows: int) -> dict[DraftContext, int]:
        if (room := self._max_rows - rows) <= 0:
            return {}
        room = min(room, MAX_STATE_DRAFTS) if self._state_slots else room
        probs = {seq: self._choose_proposer(seq, n) for seq, n in most.items() if n > 0}
        return self._draft_length.allocate(probs, rows, room)

    def _choose_proposer(self, seq: DraftContext, most: int) -> list[float]:
        """Choose the one that promises the most tokens, and return its acceptance probabilities."""
        offers = {proposer: proposer.acceptance_probs(seq, most) for proposer in self._proposers}
        best = self._chosen[seq] = max(offers, key=lambda one: sum(accumulate(offers[one], mul)))
        return offers[best]

    def _runs(self, step: Step, indices: list[int]) -> Iterator[KeptTokens]:
        layout = step.layout
        kept = zip(step.kept_rows.tolist(), indices, strict=True)
        decodes = takewhile(lambda pair: pair[0] < layout.num_decode_rows, kept)
        for index, pairs in groupby(decodes, lambda pair: pair[1]):
            seq, rows = self._by_index[index], [row for row, _ in pairs]
            yield KeptTokens(seq, len(seq.tokens) - 1 - len(rows), range(rows[0], rows[-1] + 1))
        for row, chunk in layout.chunk_rows:
            tokens = range(layout.first_token(row), layout.first_token(row) + len(chunk.tokens))
            yield KeptTokens(self._by_index[chunk.request_index], chunk.start, tokens)

    def _observe_times(self, step: Step, result: StepResult) -> None:
        self._draft_length.costs.age()
        if not step.layout.plan.chunks:
            self._draft_length.costs.observe(step.layout.num_decode_rows, result.seconds)
        began, self._ended = self._ended, time.perf_counter()
        if result.drafted and self._waits:
            idle = self._ended - began - result.seconds - self._drafting_seconds
            self._draft_length.gaps.append(max(0, idle))


def _before_end(seq: DraftContext, drafts: dict[DraftContext, list[int]]) -> list[int]:
    """Nothing follows an end token, so it needs no row."""
    end_tokens = seq.core_request.end_tokens
    return list(takewhile(lambda token: token not in end_tokens, drafts.get(seq, ())))
