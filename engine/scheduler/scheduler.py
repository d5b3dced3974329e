"""Continuous batching under one token budget: `schedule` a step, then `update_from_output`."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from engine.ipc.mailbox import Address
from engine.protocol import messages as m
from engine.protocol.chunk import Chunk
from engine.protocol.core_output import Output
from engine.protocol.model_info import ShortRope
from engine.protocol.page_hashes import PageHashes
from engine.protocol.stats import Stats
from engine.scheduler.admission import Admission
from engine.scheduler.decode_batch import DecodeBatch
from engine.scheduler.eviction_manager import EvictionManager
from engine.scheduler.image_spans import least_chunk, whole_spans
from engine.scheduler.outputs import append_tokens, check_prompt_logprobs, fail
from engine.scheduler.prefetcher import Prefetcher
from engine.scheduler.prefix_cache import PrefixCache
from engine.scheduler.sequence import Sequence
from engine.scheduler.tower_scheduler import TowerScheduler
from engine.scheduler.waiting_queue import WaitingQueue, queue_time
from tiers.pages import is_erased


class _StepInFlight(NamedTuple):
    decodes: list[Sequence]
    prefills: list[tuple[Sequence, Chunk]]


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        max_loras: int = 1,
        pipeline_depth: int = 1,
        short_rope: ShortRope | None = None,
    ) -> None:
        self.cache = cache
        self._new_sequence: Callable[..., Sequence] = Sequence
        self._token_budget, self._short_rope = max_num_batched_tokens, short_rope
        self._admission = Admission(cache, max_num_seqs, max_loras)
        self._is_pipelined = pipeline_depth > 1
        self._max_steps_in_flight = pipeline_depth if self._is_pipelined else m.STEPS_IN_FLIGHT
        self._eviction = EvictionManager(cache, max_num_seqs)
        self._waiting = WaitingQueue()
        # Oldest first. A finished sequence stays until no step or fetch is using its pages.
        self._running: dict[int, Sequence] = {}
        # A running sequence that has not finished is in one of these two.
        self._prefilling: dict[int, Sequence] = {}
        self._decoding = DecodeBatch(cache, pipeline_depth)
        self._tower = TowerScheduler(max_num_batched_tokens)
        self._free_indices = list(reversed(range(max_num_seqs)))
        self._prefetcher = Prefetcher(cache, self._waiting, self._running)
        self._finished_ids: list[int] = []
        self._steps_in_flight: deque[_StepInFlight] = deque()
        sizes = cache.page_size, cache.page_bytes
        self._totals = Stats(0, 0, 0, 0.0, 0, 0, 0, {}, *sizes, cache.device_stats())

    def add_request(self, submit: m.Submit) -> None:
        """A request that needs token masks is not admitted before `mark_ready`."""
        request, tokens = submit.core_request, submit.prompt + submit.output
        page_size, now = self.cache.page_size, self.cache.clock()
        max_length = len(submit.prompt) + request.max_tokens
        max_computed_tokens = max_length - 1
        if (short := self._short_rope) and len(tokens) <= short.context:
            request = replace(request, short_rope=short.identity)
            max_computed_tokens = min(max_computed_tokens, short.context)
        hashes = PageHashes(self.cache.root, request, page_size)
        keys = hashes.extend(tokens, len(tokens) // page_size)
        priority = self._eviction.on_arrival(request, keys, now)
        sequence = self._new_sequence(
            submit.request_id,
            request,
            queue_time(now, request.priority),
            len(submit.prompt),
            tokens,
            hashes,
            priority,
            cacheable=request.cache_store,
            max_length=max_length,
            max_computed_tokens=max_computed_tokens,
        )
        self._waiting.add(sequence)
        if not request.needs_mask:
            self.mark_ready(submit.request_id)

    def mark_ready(self, request_id: int) -> None:
        if sequence := self._waiting.get(request_id):
            sequence.waiting_for_executor = False

    def abort(self, request_id: int) -> None:
        if sequence := self._waiting.get(request_id):
            self._dequeue(sequence)
            self._finished_ids.append(request_id)
        if sequence := self._running.get(request_id):
            sequence.finished = True
            self._free_if_done(sequence)

    def abort_all(self) -> None:
        for request_id in [*(sequence.request_id for sequence in self._waiting), *self._running]:
            self.abort(request_id)

    def on_reply_ended(self, request_id: int, called_tool: bool) -> None:
        self._eviction.on_reply_ended(request_id, called_tool, self._running.get(request_id))

    def on_fetched(self, result: m.Fetched) -> None:
        sequence = self._running[result.request_id]
        self.cache.on_fetched(sequence, result)
        self._free_if_done(sequence)

    def on_fetched_back(self, result: m.FetchedBack) -> None:
        sequence = self._running[result.request_id]
        self.cache.backfill.on_fetched(sequence, result)
        self._free_if_done(sequence)

    def on_tower_result(self, result: m.TowerResult) -> list[Output]:
        """Returns the error of a request that it fails."""
        if not ((sequence := self._tower.on_result(result)) and result.error):
            return []
        outputs = fail(sequence, result.error)
        self._free_if_done(sequence)
        return outputs

    def on_tower_progress(self, seconds: float) -> None:
        self._totals.tower_seconds += seconds

    def reset_prefix_cache(self, tenant: bytes | None = None) -> None:
        """Running requests, or those of one tenant, finish but publish no more pages."""
        for sequence in self._running.values():
            if is_erased(sequence.page_hashes.tenant, tenant):
                sequence.cacheable = False
        self.cache.clear(tenant)

    def schedule(self) -> m.StepPlan | None:
        """The next step, or None until something else has happened."""
        self._admit()
        while True:
            if len(self._steps_in_flight) == self._max_steps_in_flight:
                return None
            ready = [s for s in self._prefilling.values() if self._can_prefill(s)]
            reserved = self._reserve_for(ready[0]) if ready else 0
            decodes = self._decoding.schedulable(self._token_budget - reserved)
            if self._decoding.allocate_slots(decodes):
                prefills = self._share_budget(ready, self._token_budget - len(decodes), reserved)
                if decodes or prefills:
                    return self._plan(decodes, prefills)
                if not ready:
                    return None
            # Steps and stores that end may free pages. Preempt only when none is left to wait for.
            if self._steps_in_flight or self.cache.connector.num_stores_in_flight:
                return None
            # The victim's full pages stay cached, so it resumes from whichever tier has them.
            candidates = (s for s in self._running.values() if not s.is_fetching)
            self._requeue(max(candidates, key=lambda sequence: sequence.queue_time))
            self._totals.preemptions += 1
            if not self._running:  # otherwise the others must first take the pages that it freed
                self._admit()

    def schedule_tower(self) -> m.TowerPlan | None:
        """Call this after `schedule`, which admits requests and uses up embeddings."""
        return self._tower.plan(self._prefilling.values(), self._admission.step_cost.per_token)

    def update_from_output(
        self, result: m.StepResult, frontend: Address[m.Outputs] | None = None
    ) -> list[Output]:
        """Take in the result of the oldest step in flight.

        The frontend gets its outputs first, since publishing a long prompt takes milliseconds.
        """
        decodes, prefills = self._steps_in_flight.popleft()
        outputs = self._take_prompt_logprobs(prefills, result)
        for request_id, error in result.errors.items():
            outputs += fail(self._running[request_id], error)
        sampling = decodes + [sequence for sequence, chunk in prefills if chunk.do_sample]
        outputs += append_tokens(self._owners(sampling, result.accepted), result)
        if frontend and outputs:
            frontend.send(m.Outputs(outputs))

        for sequence, chunk in prefills:
            if not chunk.do_sample:
                sequence.num_steps_in_flight -= 1
                self.cache.publish(sequence, chunk.start + len(chunk.tokens))
                self._free_if_done(sequence)
        page_size = self.cache.page_size
        for sequence in sampling:
            sequence.num_steps_in_flight -= 1
            num_written_tokens = sequence.num_computed_tokens - sequence.num_steps_in_flight
            if num_written_tokens // page_size > sequence.num_published_pages:
                self.cache.publish(sequence, num_written_tokens)
            if sequence.finished:
                self._free_if_done(sequence)
            elif num_written_tokens == sequence.max_computed_tokens:
                self._switch_to_long_rope(sequence)

        self.cache.connector.flush()
        self._decoding.num_lookahead_tokens = result.num_lookahead_tokens
        num_tokens = len(decodes) + result.drafted + sum(len(c.tokens) for _, c in prefills)
        if not result.waited_for_pages:
            self._admission.step_cost.observe(num_tokens, len(decodes), result.seconds)
            self.cache.metrics.record_step(num_tokens, result.seconds)
        self._record_step(num_tokens, len(outputs), result)
        return outputs

    def take_finished_ids(self) -> list[int]:
        """The requests that have left since the last call."""
        finished_ids, self._finished_ids = self._finished_ids, []
        return finished_ids

    @property
    def idle(self) -> bool:
        busy = self._waiting or self._running or self.cache.connector.num_stores_in_flight
        return not busy and self._tower.idle

    def stats(self) -> Stats:
        return replace(
            self._totals,
            running=len(self._running),
            queued=len(self._waiting),
            device=self.cache.device_stats(),
            cached_tokens_by_tier=dict(self.cache.metrics.cached_tokens),
            cache_groups=self.cache.group_stats(self._running.values()),
            prompt_tokens=self.cache.metrics.prompt_tokens,
            saved_prefill_seconds=self.cache.metrics.saved_seconds,
        )

    def _admit(self) -> None:
        """Admit in queue order, skipping requests whose prefix another request is computing."""
        admitted, running = [], self._running.values()
        for sequence in self._waiting:
            if not self._admission.fits_batch(sequence, running):
                break
            if sequence.waiting_for_executor or self.cache.is_blocked(sequence):
                continue
            headroom = self._admission.headroom(sequence, running)
            if self.cache.allocate(sequence, headroom, self._count_busy()):
                sequence.request_index = self._free_indices.pop()
                self._running[sequence.request_id] = sequence
                self._prefilling[sequence.request_id] = sequence
                admitted.append(sequence)
            elif not self.cache.is_blocked(sequence):
                break
        for sequence in admitted:
            self._dequeue(sequence)
        self._prefetcher.update()

    def _can_prefill(self, sequence: Sequence) -> bool:
        return not sequence.waiting_for_fetch and self._tower.can_go_on(sequence)

    def _count_busy(self) -> int:
        """The running requests that want the device's time."""
        return len(self._running) - sum(s.waiting_for_fetch for s in self._prefilling.values())

    def _dequeue(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        self._prefetcher.on_dequeued(sequence)

    def _reserve_for(self, oldest: Sequence) -> int:
        """So that no prompt can starve, the oldest gets a quarter of the budget, or its image."""
        return max(min(oldest.num_new_tokens, self._token_budget // 4), least_chunk(oldest))

    def _share_budget(
        self, ready: list[Sequence], budget: int, reserved: int
    ) -> list[tuple[Sequence, int]]:
        """Prompts get what decodes leave, by priority and shortest first."""
        budget, prefills = budget - reserved, []
        for sequence in sorted(ready, key=lambda s: (s.core_request.priority, s.num_new_tokens)):
            budget += reserved if sequence is ready[0] else 0
            if count := self._fit_chunk(sequence, budget):
                prefills.append((sequence, count))
                budget -= count
        return sorted(prefills, key=lambda pair: pair[1])

    def _fit_chunk(self, sequence: Sequence, budget: int) -> int:
        wanted = self._tower.fit_chunk(sequence, min(sequence.num_new_tokens, budget))
        wanted = whole_spans(sequence, wanted)
        return whole_spans(sequence, self.cache.fit_chunk(sequence, wanted))

    def _plan(self, decodes: list[Sequence], prefills: list[tuple[Sequence, int]]) -> m.StepPlan:
        for sequence in decodes:
            sequence.num_computed_tokens += 1
            sequence.num_steps_in_flight += 1
        chunks = [(sequence, sequence.schedule_chunk(count)) for sequence, count in prefills]
        for sequence, chunk in chunks:
            self._tower.on_scheduled(sequence, chunk)
            self.cache.on_scheduled(sequence, chunk)
            if chunk.do_sample:
                self._decoding.add(self._prefilling.pop(sequence.request_id))
        self._steps_in_flight.append(_StepInFlight(decodes, chunks))
        return m.StepPlan(
            [sequence.request_index for sequence in decodes],
            [chunk for _, chunk in chunks],
            self._decoding.take_new_pages(),
            [sequence.tokens[-1] for sequence in decodes] if self._is_pipelined else [],
        )

    def _take_prompt_logprobs(
        self, prefills: list[tuple[Sequence, Chunk]], result: m.StepResult
    ) -> list[Output]:
        """Returns the errors. After a preemption, these logprobs replace what came before."""
        scored, errors = iter(result.scored), []
        for sequence, chunk in prefills:
            if chunk.target_ids and chunk.core_request.prompt_logprobs is not None:
                sequence.prompt_logprobs[chunk.start :] = islice(scored, len(chunk.target_ids))
                errors += check_prompt_logprobs(sequence, chunk.start)
        return errors

    def _owners(self, sampling: list[Sequence], accepted: dict[int, int]) -> list[Sequence]:
        """The sequence of each sampled token. An accepted draft is one more token computed."""
        if not accepted:
            return sampling
        for request_id, count in accepted.items():
            self._running[request_id].num_computed_tokens += count
        return [s for s in sampling for _ in range(1 + accepted.get(s.request_id, 0))]

    def _record_step(self, num_tokens: int, num_generated: int, result: m.StepResult) -> None:
        self._totals.steps += 1
        self._totals.busy_seconds += result.seconds
        self._totals.computed_tokens += num_tokens
        self._totals.generated_tokens += num_generated
        self._totals.drafted_tokens += result.drafted
        self._totals.accepted_tokens += sum(result.accepted.values())

    def _requeue(self, sequence: Sequence) -> None:
        self._unschedule(sequence)
        self._free(sequence)
        self._waiting.add(sequence)

    def _switch_to_long_rope(self, sequence: Sequence) -> None:
        """Recompute it under other keys. It is in no step, as none passes `max_computed_tokens`."""
        self._requeue(sequence)
        sequence.switch_to_long_rope(self.cache.root)

    def _free_if_done(self, sequence: Sequence) -> None:
        if not sequence.finished:
            return
        self._unschedule(sequence)
        if not (sequence.num_steps_in_flight or sequence.is_fetching):
            self._free(sequence)
            self._admission.on_finished(sequence)
            self._eviction.on_finished(sequence)
            self._finished_ids.append(sequence.request_id)

    def _unschedule(self, sequence: Sequence) -> None:
        self._prefilling.pop(sequence.request_id, None)
        self._decoding.discard(sequence)

    def _free(self, sequence: Sequence) -> None:
        self._tower.free(sequence)
        self.cache.free(self._running.pop(sequence.request_id))
        self._free_indices.append(sequence.request_index)
