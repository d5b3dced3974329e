"""Speculation over several ranks. One rank drafts, and tells the others before each step.

So no choice that rests on timings, or on what a tier happened to hold, is ever made twice. Under
data-parallel attention no two ranks share a request, and each drafts for its own.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable

from engine.models.shard import Shard
from engine.protocol.messages import StepPlan, StepResult
from engine.worker.batch_layout import Drafts
from engine.worker.model_runner import ModelRunner
from engine.worker.spec_decode.proposer import DraftContext, JointDraft, Proposer
from engine.worker.spec_decode.speculator import Speculator, SpeculatorBase
from engine.worker.step import Step

_Accepted = dict[int, int]
"""How many drafts one step accepted, by request index."""

_News = tuple[Drafts, list[_Accepted]]
"""The next step's drafts, and what became of those in each step that has ended since."""


def is_drafting_rank(shard: Shard) -> bool:
    """The first rank of the last stage, which has the hidden states and the sampled tokens."""
    return shard.has_own_requests or shard.rank == shard.world_size - shard.tp_size


def make_speculator(proposer: Proposer, runner: ModelRunner) -> SpeculatorBase:
    if (shard := runner.loader.shard).world_size == 1 or shard.has_own_requests:
        return Speculator(proposer, runner)
    return _Leader(proposer, runner) if is_drafting_rank(shard) else _Follower(proposer, runner)


async def ask_to_join(shard: Shard, draft: JointDraft) -> None:
    """For the drafting rank's `Proposer.draft`, during which the others wait for its news."""
    if shard.tp_size > 1:
        await _share(shard, draft)


class OnAnotherRank(Proposer):
    """The proposer of every rank but the one that drafts."""

    def acceptance_probs(self, seq: DraftContext, most: int) -> list[float]:
        return []

    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        return {}

    def remove_request(self, seq: DraftContext) -> None:
        """It tracks none."""


class _Leader(Speculator):
    def __init__(self, proposer: Proposer, runner: ModelRunner) -> None:
        super().__init__(proposer, runner)
        self._shard, self._untold = runner.loader.shard, list[_Accepted]()

    async def draft(self, plan: StepPlan, last_report: Awaitable[None] | None) -> Drafts:
        drafts = await super().draft(plan, last_report)
        if plan.decodes:
            ended, self._untold = self._untold, []
            await _share(self._shard, (drafts, ended))
        return drafts

    def observe(self, step: Step, result: StepResult) -> None:
        super().observe(step, result)
        if drafts := step.layout.drafts:
            chunks = self._requests.chunks
            self._untold.append({i: result.accepted.get(chunks[i].request_id, 0) for i in drafts})


class _Follower(SpeculatorBase):
    def __init__(self, proposer: Proposer, runner: ModelRunner) -> None:
        self._proposer, self._shard, self._requests = proposer, runner.loader.shard, runner.requests
        self._unsettled = deque[tuple[Step, dict[int, int]]]()
        """The steps with drafts, each with the versions of its requests' records."""

    async def draft(self, plan: StepPlan, last_report: Awaitable[None] | None) -> Drafts:
        if not plan.decodes:
            return {}
        while isinstance(news := await _share(self._shard, None), JointDraft):
            await self._proposer.join(news)
        drafts, ended = news
        for accepted in ended:
            step, versions = self._unsettled.popleft()
            if not step.samples:
                self._keep(plan, step, versions, accepted)
            elif step.state and last_report:  # it must first move its own requests' slots
                await last_report
        return drafts

    def launched(self, step: Step) -> None:
        if drafts := step.layout.drafts:
            self._unsettled.append((step, {i: int(self._requests.versions[i]) for i in drafts}))

    def _keep(
        self, plan: StepPlan, step: Step, versions: dict[int, int], accepted: _Accepted
    ) -> None:
        """An earlier pipeline stage has not seen the tokens, so its records lag by the drafts."""
        for index, count in accepted.items():
            if count and self._requests.versions[index] == versions[index]:
                step.keep_drafts(index, count)
        self._requests.update(StepPlan(plan.decodes, [], last_tokens=plan.last_tokens))


async def _share(shard: Shard, news: _News | JointDraft | None) -> _News | JointDraft:
    from_ranks = await asyncio.to_thread(shard.all_gather_object, news, _News | JointDraft | None)
    return next(each for each in from_ranks if each is not None)
