"""Running one model's steps on a device: inputs up, forward pass, sampling, results down."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.config import EngineConfig
from engine.models.adapters.lora_manager import LoRAManager, SlotLoad
from engine.protocol.chunk import Chunk
from engine.protocol.messages import StepPlan
from engine.worker.arriving_pages import Arrivals, choose_layering, while_arriving
from engine.worker.batch_layout import BatchLayout, BatchShape, Drafts
from engine.worker.cache_layout import CacheLayout
from engine.worker.departing_pages import DepartingPages, DepartingStep
from engine.worker.devices.device import Device, Stream
from engine.worker.extra_outputs import ExtraOutputs, Pooling
from engine.worker.graph_runner import GraphRunner
from engine.worker.input_batch import BatchLimits, InputBatch
from engine.worker.inputs_embeds import InputsEmbeds, has_inputs_embeds
from engine.worker.model_loader import ModelBundle
from engine.worker.request_states import Needs
from engine.worker.sample.logprobs import PromptLogprobs, score_prompts
from engine.worker.sample.sampler import Sampler
from engine.worker.state_slots import StateSlots
from engine.worker.step import Step
from tiers.host.layered import Arrival

_NO_ADAPTER = "the adapter could not be read again after a restart: load it anew"
_BEYOND_PLAIN_SAMPLING = Needs.PROCESSING | Needs.LOGPROBS


class RunnerConfig(NamedTuple):
    settings: EngineConfig
    device: Device
    limits: BatchLimits
    page_count: int
    cache_layout: CacheLayout
    is_drafter: bool = False
    """A drafter samples plainly, and has no padding between its rows."""


class ModelRunner:
    """The served model has one, and so has a draft model. It allocates the device's KV pages."""

    def __init__(self, bundle: ModelBundle, config: RunnerConfig, compute: Stream) -> None:
        self.bundle, self.compute = bundle, compute
        self.model, self.loader = bundle.model, bundle.loader
        settings, self.device, self.limits, page_count, self.cache_layout, self.is_drafter = config
        self.pooling = Pooling(bundle.pooler)
        self.lora_manager = LoRAManager(self.loader, self.model.hidden_size, settings.max_loras)
        self._inputs_embeds = InputsEmbeds(self.device, bundle, self.lora_manager)
        self.layering = choose_layering(self.device, self.model, self.cache_layout)
        self.arrivals: Arrivals = {}
        self.departing = DepartingPages(self.device, self.model, self.cache_layout)
        self._eager = settings.enforce_eager or self.device.ops.name == "reference"
        compute(partial(self._allocate, page_count)).result()
        self.capture_graphs()

    def capture_graphs(self) -> None:
        """Call this again whenever memory that graphs read has moved, with no step in flight."""
        if self._eager or not self.model.capturable:
            return
        variants = (False, True)[: self.model.computes_logits * (2 - self.is_drafter)]

        def capture(shape: BatchShape) -> None:
            layout, padding = BatchLayout(StepPlan([], []), {}, shape), np.zeros(shape.rows, int)
            self._batch.upload(self._batch.stage(layout, padding, padding - 1, -1))
            self.graphs.capture(shape, variants)

        with_lora = self.lora_manager.rank > 0
        for shape in self.graphs.choose_shapes(self.limits, not self.is_drafter, with_lora):
            self.compute(partial(capture, shape)).result()

    def stage(self, plan: StepPlan, drafts: Drafts) -> Step:
        """Prepare a step's inputs in host memory. `requests.update(plan)` must come first."""
        slots, loads = self._assign_loras(plan)
        shape = BatchShape.of(plan, drafts, has_lora=bool(slots))
        arrivals = self._arriving(plan)
        departing = None if self.is_drafter else self.departing.begin(plan)
        shape = self.graphs.padded(shape, not arrivals and _is_capturable(plan))
        layout = BatchLayout(plan, drafts, shape)
        indices, samples = layout.request_indices, self.model.computes_logits
        samples &= bool(plan.decodes) or any(chunk.do_sample for chunk in plan.chunks)
        row_needs = self.requests.needs[indices] * (indices >= 0) * samples
        needs = Needs(int(np.bitwise_or.reduce(row_needs)))
        lora_slots = np.array([slots.get(index, -1) for index in indices.tolist()] if slots else [])
        state = self.state_slots.plan(layout) if self.state_slots else None
        staging = self._batch.stage(layout, row_needs, lora_slots, state.row_slots if state else -1)
        lacking = (c for c in plan.chunks if self.lora_manager.lacks(c.core_request.adapter))
        errors = {chunk.request_id: _NO_ADAPTER for chunk in lacking}
        extras = ExtraOutputs(self.pooling)
        rows = layout, self.requests, staging, row_needs, needs
        return Step(*rows, samples, extras, loads, errors, state, arrivals, departing)

    def run(self, step: Step) -> Future[float]:
        """Queue the forward pass and the sampling of a step that needs no mask."""
        return self._queue("step", self._forward_step, self._sample_step, step=step)

    def forward(self, step: Step) -> Future[float]:
        """Queue a step's forward pass. `sample` must follow before another step does."""
        return self._queue("forward", self._forward_step, step=step)

    def sample(self, step: Step) -> Future[float]:
        """Queue the rest, once `sampler.host_masks` has the step's masks."""
        return self._queue("sample", self._sample_step, step=step)

    def _queue(self, name: str, *parts: Callable[[Step], None], step: Step) -> Future[float]:
        def work() -> None:
            with self.device.span(f"kvtier.{name}"):
                for part in parts:
                    part(step)

        return self.compute(work)

    def _allocate(self, page_count: int) -> None:
        layout = self.cache_layout
        self.pages = self.device.allocate_pages(page_count, layout.device_page_bytes)
        self._regions = layout.views(self.pages)
        self._batch = InputBatch(self.device, self.limits, layout, self.model.uses_mrope)
        self.requests, self.state_slots = self._batch.requests, None
        if layout.snapshot_pages:
            self.state_slots = StateSlots(self.device, layout, self.pages, self.requests)
            self._regions |= self.state_slots.regions
        processes = self.model.computes_logits and not self.is_drafter
        self.sampler = Sampler(self.device, self.model, self._batch, self.limits, processes)
        self.graphs = GraphRunner(self.device, self._forward, self.sampler.sample)

    def _assign_loras(self, plan: StepPlan) -> tuple[dict[int, int], list[SlotLoad]]:
        """LoRA slots by request index, and those to load first. Both are empty with no LoRA."""
        if not self.lora_manager.rank:
            return {}, []
        indices = [*plan.decodes, *(chunk.request_index for chunk in plan.chunks)]
        adapters = [self.requests.chunks[index].core_request.adapter for index in indices]
        slots, loads = self.lora_manager.assign(adapters)
        return dict(zip(indices, slots, strict=False)), loads

    def _arriving(self, plan: StepPlan) -> list[Arrival]:
        """A decode has none, since its prompt's first step did not end until they had arrived."""
        arrivals = (self.arrivals.get(chunk.request_id) for chunk in plan.chunks)
        return [arrival for arrival in arrivals if arrival and not arrival.complete]

    def _forward_step(self, step: Step) -> None:
        layout, chunks = step.layout, step.layout.plan.chunks
        self.lora_manager.load_slots(step.lora_loads)
        embeds = self._inputs_embeds.gather(layout, step.errors)
        lookahead = self._bidirectional_reach(layout)
        self._batch.upload(step.staging)
        self.sampler.start_requests(chunks)
        num_scored = sum(len(chunk.target_ids) for chunk in chunks)
        hooks = step.arrivals, step.departing
        # `_is_capturable` must foresee these, or the step is padded for a graph in vain.
        needs_eager = embeds or num_scored or any(hooks) or lookahead is not None
        with step.state.copying() if step.state else nullcontext(), self._launching():
            if needs_eager:
                states = self._forward(layout.shape, num_scored, embeds, lookahead, *hooks)
            else:
                states = self.graphs.forward(layout.shape)
            if step.samples_at_once:
                self._launch_sampler(step)
        if not self.model.computes_logits:
            return
        # The sampler's graph may overwrite `states`, so these come first.
        step.extra_outputs.pool(layout, states, self.model)
        if routed := step.rows_needing(Needs.ROUTED_EXPERTS):
            slots = self._batch.rows(0).slots[0]
            step.extra_outputs.gather_routes(routed, layout, slots, self._regions, self.device)
        if num_scored:
            step.prompt_logprobs = self._score(chunks, states[layout.shape.rows :])

    def _bidirectional_reach(self, layout: BatchLayout) -> Tensor | None:
        return self._inputs_embeds.lookahead(layout)

    def _score(self, chunks: list[Chunk], states: Tensor) -> list[PromptLogprobs]:
        return score_prompts(chunks, states, self.model, self.device)

    def _forward(
        self,
        shape: BatchShape,
        num_scored: int = 0,
        embeds: tuple[Tensor, Tensor] | None = None,
        lookahead: Tensor | None = None,
        arrivals: Sequence[Arrival] = (),
        departing: DepartingStep | None = None,
    ) -> Tensor:
        """The final hidden states at `logits_indices`. This is what a graph captures."""
        rows, page_size = self._batch.rows(shape.rows), self.limits.page_size
        self.device.ops.prepare_inputs(self.requests.table, rows, page_size)
        inputs = self._batch.model_inputs(shape, num_scored, embeds, lookahead)
        with while_arriving(self._regions, self.cache_layout, arrivals, self.device.ops) as regions:
            states = self.loader.shard.forward(
                self.model, inputs, self.departing.watch(regions, departing)
            )
        if self.model.computes_logits:
            self.sampler.take_states(states[: shape.rows])
        return states

    def _sample_step(self, step: Step) -> None:
        if not step.samples:
            return
        rows = step.layout.shape.rows
        if Needs.MASK in step.needs:
            self.sampler.upload_masks(int(np.count_nonzero(step.row_needs & Needs.MASK.value)))
        if in_torch := step.rows_needing(Needs.TORCH):
            self.sampler.sample(rows, True, [(row, chunk.core_request) for row, chunk in in_torch])
        elif not step.samples_at_once:
            with self._launching():
                self._launch_sampler(step)
        self._batch.download(step.staging, Needs.LOGPROBS in step.needs)

    def _launch_sampler(self, step: Step) -> None:
        self.graphs.sample(step.layout.shape.rows, bool(step.needs & _BEYOND_PLAIN_SAMPLING))

    def _launching(self) -> AbstractContextManager[object]:
        return self.device.ops.deferred() if self.model.capturable else nullcontext()


def _is_capturable(plan: StepPlan) -> bool:
    """By the plan alone, since all ranks must pad a step alike."""
    return not any(c.target_ids or c.pages_for_peer or has_inputs_embeds(c) for c in plan.chunks)
