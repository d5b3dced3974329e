"""One step's state, from its staged inputs to its results."""

from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np

from engine.models.adapters.lora_manager import SlotLoad
from engine.protocol.chunk import Chunk
from engine.protocol.messages import StepResult
from engine.protocol.results import Logprob
from engine.worker.batch_layout import BatchLayout
from engine.worker.departing_pages import DepartingStep
from engine.worker.extra_outputs import ExtraOutputs
from engine.worker.input_batch import Staging
from engine.worker.request_states import Needs, RequestStates
from engine.worker.sample.logprobs import PromptLogprobs, with_top_logprobs
from engine.worker.state_slots import StatePlan
from tiers.host.layered import Arrival

_NEEDS_HOST = Needs.MASK | Needs.TORCH | Needs.ROUTED_EXPERTS


@dataclass
class Step:
    layout: BatchLayout
    requests: RequestStates
    staging: Staging
    row_needs: np.ndarray
    needs: Needs
    """What any of its rows needs."""
    samples: bool
    extra_outputs: ExtraOutputs
    lora_loads: list[SlotLoad]
    errors: dict[int, str]
    """Why each request that failed in this step did, by `request_id`."""
    state: StatePlan | None = None
    arrivals: list[Arrival] = field(default_factory=list)
    """The hits that it reads, and that are still being copied to the device."""
    departing: DepartingStep | None = None
    """Set if its pages go to another replica layer by layer."""
    row_errors: dict[int, str] = field(default_factory=dict)
    """Errors that count only if their row is kept."""
    prompt_logprobs: list[PromptLogprobs] = field(default_factory=list)
    kept_rows: np.ndarray = field(init=False)
    """Once it has ended, the row of each token in its result."""
    samples_at_once: bool = field(init=False)
    """The host has no part between its forward pass and sampler, so they are launched as one."""

    def __post_init__(self) -> None:
        uses_host = self.layout.plan.chunks or self.needs & _NEEDS_HOST
        self.samples_at_once = self.samples and not uses_host

    def rows_needing(self, need: Needs) -> list[tuple[int, Chunk]]:
        """Each with the latest chunk of its request."""
        if need not in self.needs:
            return []
        (rows,) = (self.row_needs & need.value).nonzero()
        indices = self.layout.request_indices[rows].tolist()
        return list(zip(rows.tolist(), map(self.requests.chunks.__getitem__, indices), strict=True))

    def finish(self, seconds: float) -> StepResult:
        """Read the results, once the device has done the step."""
        layout, staging = self.layout, self.staging
        is_kept = np.zeros(layout.shape.rows, np.bool_)
        is_kept[: layout.num_decode_rows] = layout.draft_depths[: layout.num_decode_rows] == 0
        for row, chunk in layout.chunk_rows:
            is_kept[row] = chunk.do_sample
        accepted = self._accept_drafts(is_kept) if self.samples else {}
        self.kept_rows = rows = (is_kept & self.samples).nonzero()[0]
        for row, error in self.row_errors.items():
            if is_kept[row]:
                self.errors[self.requests.chunks[layout.request_indices[row]].request_id] = error

        sampled = list(map(Logprob, staging.tokens[rows].tolist(), staging.logprobs[rows].tolist()))
        if Needs.LOGPROBS in self.needs:
            counts = self.requests.num_logprobs[layout.request_indices[rows]]
            sampled = with_top_logprobs(
                sampled, counts, staging.top_ids[rows], staging.top_scores[rows]
            )
        scored = [entry for part in self.prompt_logprobs for entry in part.read()]
        extras, drafted = (
            self.extra_outputs.read(rows),
            layout.num_decode_rows - len(layout.decodes),
        )
        result = StepResult(sampled, scored, seconds, self.errors, extras, drafted, accepted)
        result.waited_for_pages = bool(self.arrivals)
        return result

    def keep_drafts(self, index: int, count: int) -> None:
        """Move the host's record of a request past its first `count` drafts."""
        self.requests.num_computed[index] += count
        if self.state:
            last = self.layout.draft_rows[index] + count
            self.state.slots.keep_draft(index, self.state.row_slots[last])

    def _accept_drafts(self, is_kept: np.ndarray) -> dict[int, int]:
        """As `Ops.commit_tokens` has done on the device. Returns the counts, by `request_id`."""
        accepted = {}
        for index, row in self.layout.draft_rows.items():
            drafts = self.layout.drafts[index]
            sampled = self.staging.tokens[row : row + len(drafts)].tolist()
            if count := sum(takewhile(bool, map(eq, drafts, sampled))):
                is_kept[row : row + 1 + count] = True
                accepted[self.requests.chunks[index].request_id] = count
                self.keep_drafts(index, count)
        return accepted
