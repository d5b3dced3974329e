"""The page allocator of a tier in memory. The device and the host each have one."""

import time
from collections.abc import Callable, Iterable
from itertools import takewhile

from tiers.pages import MAX_HINTED_SHARE, MemoryStats, RetentionHint, eviction_order, is_erased
from tiers.policy.eviction import EvictionQueue

_AFTER_ALL_LEAVES = 1 << 20  # above any hint's priority


class PagePool:
    """Reference-counted pages. Each is free, held, or cached under a key and evictable.

    A page with a cached child is evicted only when no other can be, whatever its score.
    With `caching` off, a page loses its key as soon as nothing holds it.
    """

    def __init__(self, size: int, caching: bool = True, clock: Callable[[], float] = time.time):
        self.size = size
        self.on_added: Callable[[bytes], None] | None = None
        self.on_removed: Callable[[bytes], None] | None = None
        self._evictions = 0
        self._caching = caching
        self._clock = clock
        self._free = list(reversed(range(size)))
        self._ref_counts = [0] * size
        self._keys: list[bytes | None] = [None] * size
        self._scores = [0.0] * size
        self._tenants: list[bytes | None] = [None] * size
        self._parents = [b""] * size
        self._num_children: dict[bytes, int] = {}
        self._pages: dict[bytes, int] = {}
        self._hints: dict[bytes, RetentionHint] = {}
        self._evictable: EvictionQueue[tuple[int, float]] = EvictionQueue()
        self._hints_by_strength: EvictionQueue[tuple[int, float]] = EvictionQueue()
        self._hints_by_expiry: EvictionQueue[float] = EvictionQueue()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def stats(self) -> MemoryStats:
        capacity = self.size if self._caching else 0
        return MemoryStats(capacity, len(self._pages), self.size - self.available, self._evictions)

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of `keys`, up to the first that is not cached."""
        return [self._pages[key] for key in takewhile(self._pages.__contains__, keys)]

    def hold_prefix(self, keys: Iterable[bytes]) -> list[int]:
        self.hold(pages := self.find_prefix(keys))
        return pages

    def count_evictable(self, pages: Iterable[int]) -> int:
        return sum(not self._ref_counts[page] for page in pages)

    def has_room_for(self, score: float, hint: RetentionHint | None) -> bool:
        """Whether a page can be had without evicting one that scores higher."""
        if self._free or not self._evictable:
            return bool(self._free)
        self._drop_stale_hints()
        return self._evictable.lowest()[0] < eviction_order(score, hint)

    def allocate(self, count: int) -> list[int]:
        """Hold `count` of the available pages. They are in order, so that copies can be merged."""
        self._drop_stale_hints()
        while len(self._free) < count:
            self._unpublish(self._evictable.lowest()[1])
            self._evictions += 1
        pages = sorted(self._free.pop() for _ in range(count))
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._ref_counts[page] += 1
            if (key := self._keys[page]) is not None:
                self._evictable.discard(key)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if (key := self._keys[page]) is None:
                self._free.append(page)
            elif self._caching:
                self._requeue(key)
            else:
                self._unpublish(key)

    def publish(
        self,
        page: int,
        key: bytes,
        score: float,
        hint: RetentionHint | None = None,
        tenant: bytes | None = None,
        parent: bytes = b"",
    ) -> int:
        """Cache a held, written page under `key`. Returns the first page to have had that key."""
        if key not in self._pages:
            self._pages[key], self._keys[page], self._scores[page] = page, key, score
            self._tenants[page], self._parents[page] = tenant, parent
            self._count_child(parent, 1)
            if self.on_added:
                self.on_added(key)
        self.touch(key, score, hint)
        return self._pages[key]

    def touch(self, key: bytes, score: float, hint: RetentionHint | None = None) -> None:
        """Raise a published page to at least this score and hint."""
        page = self._pages[key]
        self._scores[page] = max(self._scores[page], score)
        if hint:
            self._drop_stale_hints()
            self._hints[key] = hint = hint.merge(self._hints.get(key))
            self._hints_by_expiry.put(key, hint.until)
        if key in self._hints:
            self._hints_by_strength.put(key, self._eviction_order(key))
        self._requeue(key)

    def rescore(self, key: bytes, score: float) -> bool:
        """Replace a page's score, even with a lower one. Returns whether the page is cached."""
        if (page := self._pages.get(key)) is not None:
            self._scores[page] = score
            self.touch(key, score)
        return page is not None

    def clear(self, tenant: bytes | None = None) -> None:
        """Forget every key, or one tenant's. Held pages stay with their holders."""
        for key, page in list(self._pages.items()):
            if is_erased(self._tenants[page], tenant):
                self._unpublish(key)

    def _eviction_order(self, key: bytes) -> tuple[int, float]:
        return eviction_order(self._scores[self._pages[key]], self._hints.get(key))

    def _requeue(self, key: bytes) -> None:
        if not self._ref_counts[self._pages[key]]:
            priority, score = self._eviction_order(key)
            priority += _AFTER_ALL_LEAVES * (key in self._num_children)
            self._evictable.put(key, (priority, score))

    def _count_child(self, parent: bytes, change: int) -> None:
        if not parent:
            return
        before = self._num_children.pop(parent, 0)
        if after := before + change:
            self._num_children[parent] = after
        if not (before and after) and parent in self._pages:
            self._requeue(parent)

    def _unpublish(self, key: bytes) -> None:
        if key in self._hints:
            self._drop_hint(key)
        self._evictable.discard(key)
        page = self._pages.pop(key)
        self._keys[page] = None
        self._count_child(self._parents[page], -1)
        if self.on_removed:
            self.on_removed(key)
        if not self._ref_counts[page]:
            self._free.append(page)

    def _drop_stale_hints(self) -> None:
        while self._hints and self._hints_by_expiry.lowest()[0] <= self._clock():
            self._drop_hint(self._hints_by_expiry.lowest()[1])
        while len(self._hints) > self.size * MAX_HINTED_SHARE:
            self._drop_hint(self._hints_by_strength.lowest()[1])

    def _drop_hint(self, key: bytes) -> None:
        del self._hints[key]
        self._hints_by_strength.discard(key)
        self._hints_by_expiry.discard(key)
        self._requeue(key)
