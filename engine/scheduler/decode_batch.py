"""The sequences that are decoding. The device knows their tokens, so a step only names them."""

from bisect import insort
from heapq import nsmallest
from operator import attrgetter

from engine.protocol.chunk import NewPage
from engine.scheduler.prefix_cache import PrefixCache
from engine.scheduler.sequence import Sequence


class DecodeBatch:
    """It is kept sorted by pages, so that sequences with a common prefix lie side by side."""

    def __init__(self, cache: PrefixCache, pipeline_depth: int) -> None:
        self.num_lookahead_tokens = 0
        """The room for draft tokens that the executor last asked for."""
        self._cache, self._pipeline_depth = cache, pipeline_depth
        self._sequences: list[Sequence] = []
        self._new_pages: list[NewPage] = []

    def add(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=attrgetter("pages"))

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._sequences:
            self._sequences.remove(sequence)

    def schedulable(self, budget: int) -> list[Sequence]:
        """With pp, a decode needs its last token, so decodes take turns to fill the pipeline."""
        ready = [s for s in self._sequences if s.num_computed_tokens < s.max_computed_tokens]
        if self._pipeline_depth > 1:
            ready = [s for s in ready if not s.num_steps_in_flight]
            budget = min(budget, -(-len(self._sequences) // self._pipeline_depth))
        if len(ready) <= budget:
            return ready
        earliest = set(nsmallest(budget, ready, key=attrgetter("queue_time")))
        return [sequence for sequence in ready if sequence in earliest]

    def allocate_slots(self, decodes: list[Sequence]) -> bool:
        """Make room for a token of each, and for drafts as long as pages are to spare."""
        size, each = self._cache.page_size, 1 + self._cache.group.pages_per_growth()
        full = [s for s in decodes if s.num_computed_tokens == size * len(s.pages)]
        if each * len(full) > self._cache.pool.available:
            return False
        for sequence in full:
            self._grow(sequence, sequence.num_computed_tokens + 1)
        for sequence in decodes if self.num_lookahead_tokens else ():
            wanted = sequence.num_computed_tokens + 1 + self.num_lookahead_tokens
            wanted = min(wanted, sequence.max_computed_tokens)
            needed = self._cache.pages_for(wanted) - len(sequence.pages)
            if needed > 0 and each * (needed + len(decodes)) <= self._cache.pool.available:
                self._grow(sequence, wanted)
        return True

    def take_new_pages(self) -> list[NewPage]:
        new_pages, self._new_pages = self._new_pages, []
        return new_pages

    def _grow(self, sequence: Sequence, num_tokens: int) -> None:
        needed = self._cache.pages_for(num_tokens) - len(sequence.pages)
        for page in self._cache.pool.allocate(needed):
            for table, entry in enumerate((page, *self._cache.group.grow(sequence))):
                self._new_pages.append((sequence.request_index, table, len(sequence.pages), entry))
            sequence.pages.append(page)
