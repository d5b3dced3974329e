"""Counts cache hits and the time that they save, and gives each request its miss reason."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from engine.protocol.core_output import CacheHit
from engine.protocol.messages import Fetched
from engine.scheduler.ghost_entries import GhostEntries
from engine.scheduler.sequence import Sequence
from tiers.pages import TIERS, MissDiagnosis, MissReason, Tier

_USUAL_SHORTFALL = 48
"""A cache group is named as the reason for a miss only if it costs more tokens than this."""

_MAX_BUSY_FACTOR = 8
"""However busy the device is, a request must not wait much longer for a load than it has to."""

_COMPUTE_BOUND_PAGES = 8
"""A smaller step is bound by memory, so it prices only hits of about its own size."""


class StepTime(NamedTuple):
    num_tokens: int
    seconds: float


class CacheMetrics:
    def __init__(self, page_size: int, tiers: Iterable[Tier]) -> None:
        self.cached_tokens: dict[str, int] = dict.fromkeys([*TIERS, *tiers], 0)
        self.prompt_tokens = 0
        self.saved_seconds = 0.0
        self.seconds_per_page = 0.0
        """What prefill has recently cost, or 0 before it has been measured."""
        self.largest_step = StepTime(0, 0.0)
        """It prices hits until then, and may be from before a restart."""
        self.on_largest_step: Callable[[StepTime], object] = lambda _: None
        self.recomputed_for_group = 0
        """Tokens that matched pages of full attention, but that the cache group could not serve."""
        self.ghost_entries = GhostEntries(page_size)
        self._page_size = page_size
        self._unpriced_tokens = 0

    def record_step(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= max(self._page_size, 2 * self.largest_step.num_tokens):
            self.largest_step = StepTime(num_tokens, seconds)
            self.on_largest_step(self.largest_step)
        if num_tokens >= _COMPUTE_BOUND_PAGES * self._page_size:
            latest, average = seconds * self._page_size / num_tokens, self.seconds_per_page
            self.seconds_per_page = average + (latest - average) / 4 if average else latest
        if self._unpriced_tokens:
            self._add_saving(0)

    def recompute_seconds(self, num_others: int) -> float:
        """What a page of prefill costs in all. It holds up each other request for as long."""
        return self.seconds_per_page * min(1 + num_others, _MAX_BUSY_FACTOR)

    def record_lookup(self, sequence: Sequence, fetched: Fetched, group_miss: MissReason) -> None:
        """Set `cache_hit`. `group_miss` is the reason to give if the cache group cut it short."""
        if sequence.cache_hit is not None:  # what it finds again after preemption is no saving
            return
        tiers = _leading_tiers(sequence, fetched)
        tiers = tiers[: sequence.num_computed_tokens // self._page_size]
        hit = self._record(sequence, tiers, fetched)
        cached = sum(hit.tokens_by_tier.values())
        shortfall = sequence.num_hit_pages * self._page_size - sequence.num_computed_tokens
        self.recomputed_for_group += max(0, shortfall)
        if shortfall > _USUAL_SHORTFALL:
            hit.miss, hit.miss_token = group_miss, cached
        elif not sequence.needs_prompt_states:
            hit.miss, hit.miss_token = self._explain(sequence, cached + shortfall, fetched)

    def record_split(self, sequence: Sequence, fetched: Fetched, later: list[Tier]) -> None:
        """The same for a hit that goes on with `later` pages, after some that were computed."""
        if sequence.cache_hit is None:
            tiers = _leading_tiers(sequence, fetched)
            hit = self._record(sequence, [*tiers, *later], fetched)
            hit.miss, hit.miss_token = self._explain(
                sequence, len(tiers) * self._page_size, fetched
            )

    def _record(self, sequence: Sequence, tiers: list[str | None], fetched: Fetched) -> CacheHit:
        by_tier = {tier: tiers.count(tier) * self._page_size for tier in self.cached_tokens}
        for tier, num_tokens in by_tier.items():
            self.cached_tokens[tier] += num_tokens
        self.prompt_tokens += len(sequence.tokens)
        self._add_saving(sum(by_tier.values()))
        sequence.cache_hit = CacheHit(by_tier, None, None, sequence.admitted_at, fetched.loaded_at)
        return sequence.cache_hit

    def _explain(
        self, sequence: Sequence, matched: int, fetched: Fetched
    ) -> tuple[MissReason | None, int | None]:
        if matched + self._page_size >= len(sequence.tokens):
            return None, None
        index = matched // self._page_size
        diagnosis = MissDiagnosis(fetched.miss, fetched.shared_tokens)
        if sequence.fingerprints:
            missed = sequence.fingerprints.of(sequence.tokens, index)
            key = sequence.page_hashes.keys[index]
            diagnosis = diagnosis.merge(self.ghost_entries.diagnose(key, missed))
        miss = diagnosis.miss
        if miss in (None, "never_seen", "new_suffix") or (miss == "diverged" and not matched):
            miss = "new_suffix" if matched else "never_seen"
        return miss, matched + diagnosis.shared_tokens

    def _add_saving(self, num_tokens: int) -> None:
        """Hits are priced at the current speed. Those before any measurement wait for the first."""
        self._unpriced_tokens += num_tokens
        timed, seconds = self.largest_step
        if self.seconds_per_page:
            timed, seconds = self._page_size, self.seconds_per_page
        elif timed < _COMPUTE_BOUND_PAGES * self._page_size and self._unpriced_tokens > 4 * timed:
            return
        self.saved_seconds += self._unpriced_tokens * seconds / max(1, timed)
        self._unpriced_tokens = 0


def _leading_tiers(sequence: Sequence, fetched: Fetched) -> list[str | None]:
    return [*["device"] * sequence.num_device_hits, *fetched.tiers]
