"""Drafting with Gemma 4's assistant, in which every rank of the last stage takes part."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine.models.model import Regions
from engine.worker.model_runner import ModelRunner
from engine.worker.spec_decode.draft_length import StepCosts
from engine.worker.spec_decode.gemma4_assistant import AssistantLayers, Gemma4Assistant
from engine.worker.spec_decode.hidden_states import HiddenStateTap, StepStates, activations
from engine.worker.spec_decode.network_proposer import PRIOR_RATE, DraftState
from engine.worker.spec_decode.proposer import (
    AcceptanceRate,
    DraftContext,
    JointDraft,
    KeptTokens,
    Proposer,
)
from engine.worker.spec_decode.ranks import OnAnotherRank, ask_to_join
from engine.worker.step import Step
from engine_kernels.metadata import Batch
from engine_kernels.requests import NUM_FIELDS


class _AssistantRank(Proposer):
    def __init__(self, layers: AssistantLayers) -> None:
        self._layers = layers

    def attach(self, target: ModelRunner, root: Callable[[], bytes]) -> None:
        self._target = target

    def sleep(self) -> None:
        self._move_weights(torch.device("cpu"))

    def wake(self) -> None:
        self._move_weights(self._target.device.ops.device)

    def _move_weights(self, device: torch.device) -> None:
        def move() -> None:
            for tensor in self._layers.loader.tensors:
                tensor.data = tensor.data.to(device)

        self._target.compute(move).result()

    def _regions(self) -> Regions:
        views = self._target.cache_layout.views(self._target.pages)
        return {source: views[name] for source, name in self._layers.sources.items()}

    def _batches(self, draft: JointDraft) -> dict[str, Batch]:
        """A request's last token has no KV yet, so its position is also the length to attend to."""
        requests, tables = self._target.requests, self._target.cache_layout.tables
        lengths, count = self._upload(draft.lengths), len(draft.lengths)
        starts = [index * requests.record_size + NUM_FIELDS for index in draft.request_indices]
        batch = Batch(
            positions=lengths,
            slots=self._upload([-1] * count),
            query_starts=self._upload(list(range(count + 1))),
            lengths=lengths,
            page_starts=self._upload(starts),
            pages=requests.table.view(-1),
            decodes=count,
            longest_query=1,
        )
        table_of = {r.name: index for index, table in enumerate(tables) for r in table.regions}
        return {
            source: replace(batch, pages=batch.pages[table_of[name] * requests.table_size :])
            for source, name in self._layers.sources.items()
        }

    def _upload(self, values: list[int]) -> Tensor:
        return self._target.device.upload(np.array(values, np.int32))


class AssistantFollower(OnAnotherRank, _AssistantRank):
    async def join(self, draft: JointDraft) -> None:
        def run() -> None:
            layers, regions, batches = self._layers, self._regions(), self._batches(draft)
            for _ in range(draft.depth):
                zeros = activations(layers.loader.ops, len(draft.lengths), layers.arch.hidden_size)
                layers(zeros, regions, batches)

        await asyncio.wrap_future(self._target.compute(run))


class AssistantProposer(_AssistantRank):
    """It has no pages of its own, so it drafts at full speed after any hit."""

    def __init__(self, assistant: Gemma4Assistant, tap: HiddenStateTap) -> None:
        super().__init__(assistant.layers)
        self._assistant, self._tap = assistant, tap
        self._acceptance_rate, self._costs = AcceptanceRate(PRIOR_RATE), StepCosts()
        self._states: dict[DraftContext, DraftState] = {}
        self._launched = deque[tuple[StepStates, np.ndarray]]()
        self._last_rows: dict[DraftContext, tuple[StepStates, int, int]] = {}
        """The step and the row of each request's last hidden state, and its request index."""

    def acceptance_probs(self, seq: DraftContext, most: int) -> list[float]:
        return [float(self._states[seq].acceptance_rate)] * most if seq in self._states else []

    def seconds(self, batch_size: int) -> float:
        return self._costs(batch_size)

    def launched(self, step: Step) -> None:
        layout = step.layout
        states = StepStates(self._target.compute, lambda: self._tap.states[: layout.shape.tokens])
        self._launched.append((states, layout.for_tokens(layout.request_indices)))

    def observe(self, runs: Iterable[KeptTokens], seconds: float) -> None:
        self._costs.age()
        states, indices = self._launched.popleft()
        for seq, _, rows in runs:
            state = self._states.setdefault(seq, DraftState(AcceptanceRate(self._acceptance_rate)))
            state.score(seq.tokens)
            state.drafts, self._last_rows[seq] = [], (states, rows[-1], int(indices[rows[-1]]))

    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        if not counts:
            return {}
        seqs, depth, steps = list(counts), max(counts.values()), list[Tensor]()
        started, indices = time.perf_counter(), [self._last_rows[seq][2] for seq in seqs]
        draft = JointDraft(indices, [len(seq.tokens) - 1 for seq in seqs], depth)
        await ask_to_join(self._layers.loader.shard, draft)
        await asyncio.wrap_future(
            self._target.compute(lambda: steps.append(self._run(seqs, draft)))
        )
        self._costs.observe(len(seqs), (time.perf_counter() - started) / depth)
        for seq, tokens in zip(seqs, steps[0].tolist(), strict=True):
            state = self._states[seq]
            state.drafts, state.drafted_at = tokens[: counts[seq]], len(seq.tokens)
        return {seq: self._states[seq].drafts for seq in seqs}

    def remove_request(self, seq: DraftContext) -> None:
        self._states.pop(seq, None)
        self._last_rows.pop(seq, None)

    def _run(self, seqs: list[DraftContext], draft: JointDraft) -> Tensor:
        """[requests, depth]: their drafts, in host memory."""
        regions, batches = self._regions(), self._batches(draft)
        last_rows = [self._last_rows[seq] for seq in seqs]
        states = torch.stack([step.tensor[row] for step, row, _ in last_rows])
        tokens = [self._upload([seq.tokens[-1] for seq in seqs])]
        for _ in range(draft.depth):
            token, states = self._assistant(tokens[-1], states, regions, batches)
            tokens.append(token)
        return torch.stack(tokens[1:], 1).cpu()
