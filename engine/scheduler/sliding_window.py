"""The cache group of sliding-window layers, which hold only their window on the device."""

from itertools import chain, takewhile

import numpy as np

from engine.protocol.chunk import Chunk
from engine.protocol.model_info import WindowSpec
from engine.scheduler.cache_group import CacheGroup
from engine.scheduler.sequence import Sequence
from engine.scheduler.tier_connector import page_refs
from tiers.pages import PageRef, Placement
from tiers.policy.scorer import MAX_BONUS
from tiers.pool import PagePool

Parts = tuple[int, ...]
"""The device pages that hold the window layers' share of one page: one for each page table."""


class SlidingWindow(CacheGroup):
    """Below the device a page is whole, with all its layers, so a hit can end at any page.

    On the device, parts that have slid out of the window stay cached, but are evicted first.
    """

    name = "sliding_window"

    def __init__(self, spec: WindowSpec, pool: PagePool, page_size: int) -> None:
        self._spec, self._pool, self._page_size = spec, pool, page_size
        self._held: dict[Sequence, dict[int, Parts]] = {}  # by page index, in order
        self._fetching: dict[Sequence, dict[int, Parts]] = {}

    def footprint(self, num_pages: np.ndarray) -> np.ndarray:
        return self._spec.tables * np.minimum(num_pages, self._spec.max_pages(self._page_size))

    def num_held(self, sequence: Sequence) -> int:
        return self._spec.tables * len(self._held.get(sequence, ()))

    def admit(self, sequence: Sequence, num_pages: int) -> int:
        end, found = num_pages, dict[int, Parts]()
        for index in reversed(range(num_pages)):
            if index < self._first_needed(end):
                break
            if parts := self._find(sequence.page_hashes.keys[index]):
                found[index] = parts
            else:
                end, found = index, {}
        self._held[sequence] = dict(reversed(found.items()))
        self._pool.hold(chain(*found.values()))
        return end

    def start_fetch(self, sequence: Sequence, end: int) -> list[PageRef] | None:
        window, keys = range(self._first_needed(end), end), sequence.page_hashes.keys
        found = {index: self._find(keys[index]) for index in window}
        missing = [index for index, parts in found.items() if not parts]
        self._pool.hold(cached := [*chain(*found.values())])
        if self._pool.available < self._spec.tables * len(missing):
            self._pool.release(cached)
            return None
        self._fetching[sequence] = found = found | {index: self._allocate() for index in missing}
        return page_refs(sequence, missing, lambda index: (-1, *found[index]))

    def end_fetch(self, sequence: Sequence, end: int, succeeded: bool) -> None:
        unused = self._fetching.pop(sequence)
        if succeeded:
            unused, self._held[sequence] = self._held[sequence], unused
        self._pool.release(chain(*unused.values()))

    def fit_chunk(self, sequence: Sequence, num_tokens: int) -> int:
        held, start = self._held[sequence], sequence.num_computed_tokens
        end = max(held, default=start // self._page_size - 1) + 1
        while end * self._page_size < start + num_tokens:
            if self._pool.available < self._spec.tables:
                return end * self._page_size - start
            held[end], end = self._allocate(), end + 1
        return num_tokens

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        held = self._held[sequence]
        chunk.first_window_page, chunk.window_pages = min(held), list(held.values())

    def pages_per_growth(self) -> int:
        return self._spec.tables

    def grow(self, sequence: Sequence) -> Parts:
        parts = self._held[sequence][len(sequence.pages)] = self._allocate()
        return parts

    def placement(self, sequence: Sequence, index: int) -> Placement:
        parts = self._held[sequence].get(index)
        return (sequence.pages[index], *parts) if parts else -1

    def placements_for_peer(self, keys: list[bytes], pages: list[int]) -> list[Placement]:
        whole = takewhile(bool, map(self._find, keys))
        return [(page, *parts) for page, parts in zip(pages, whole, strict=False)]

    def on_written(self, sequence: Sequence, pages: range) -> None:
        held, first_needed = self._held[sequence], self._first_needed(pages.stop)
        # Another question about the same document branches shortly before the prompt's end.
        prompt_end = sequence.num_prompt_tokens // self._page_size
        likely = range(self._first_needed(self._first_needed(prompt_end)), prompt_end)
        for index in pages:
            if index in held:
                is_likely = index in likely or index < sequence.num_hit_pages
                self._publish(sequence, index, 0 if is_likely else 2 * MAX_BONUS)
        for index in list(takewhile(first_needed.__gt__, held)):
            self._pool.release(held.pop(index))

    def free(self, sequence: Sequence) -> None:
        """Its last window is where the next turn of a chat will begin."""
        for index in self._held[sequence]:
            if index < sequence.num_published_pages:
                self._publish(sequence, index, 0)
        self._pool.release(chain(*self._held.pop(sequence).values()))

    def _first_needed(self, num_pages: int) -> int:
        """The first page that attention may read for the token after so many pages."""
        return self._spec.first_token(num_pages * self._page_size) // self._page_size

    def _allocate(self) -> Parts:
        return tuple(self._pool.allocate(self._spec.tables))

    def _keys(self, key: bytes) -> list[bytes]:
        return [b"%b%d" % (key, table) for table in range(self._spec.tables)]

    def _find(self, key: bytes) -> Parts:
        parts = self._pool.find_prefix(self._keys(key))
        return tuple(parts) if len(parts) == self._spec.tables else ()

    def _publish(self, sequence: Sequence, index: int, penalty: float) -> None:
        if not sequence.cacheable:
            return
        priority, keys = sequence.eviction_priority, self._keys(sequence.page_hashes.keys[index])
        score, hint = priority.score("device", index), None if penalty else priority.hint(index)
        for page, key in zip(self._held[sequence][index], keys, strict=True):
            self._pool.publish(page, key, score - penalty, hint, sequence.page_hashes.tenant)
