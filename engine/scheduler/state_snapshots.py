"""The cache group of recurrent layers, whose state can be reused only where it was saved."""

import hashlib
import math
from dataclasses import dataclass, field

from engine.protocol.chunk import Chunk
from engine.protocol.model_info import StateSpec
from engine.scheduler.cache_group import CacheGroup
from engine.scheduler.sequence import Sequence
from engine.scheduler.tier_connector import TierConnector
from tiers.pages import MissReason, PageRef
from tiers.policy.scorer import STEP
from tiers.pool import PagePool

_MIN_GAP_TOKENS = 32
"""A snapshot that is closer than this to the one before it is not taken."""

_MIN_INTERVAL_TOKENS = 512
_SECONDS_PER_HALVING = 10.0
"""How much sooner a snapshot is evicted for each halving of the tokens that it saves per byte."""


@dataclass(slots=True)
class _Snapshots:
    """Those of one running sequence."""

    hit: int
    restored: list[int]
    """The pages of the snapshot at `hit`, held until a step has read them."""
    fetching: list[int] = field(default_factory=list)
    planned: list[int] | None = None
    """The positions of those still to take, last first."""
    taken: dict[int, list[int]] = field(default_factory=dict)
    """By position, those that a step in flight is writing."""
    latest: int = 0
    """The position of the last that was published."""
    rolling: list[int] = field(default_factory=list)
    """The worker saves the state here again and again as it decodes, for the reply's end."""
    first_decode: int = 0


class StateSnapshots(CacheGroup):
    """A snapshot is a run of ordinary pages, with keys that derive from its last KV page's.

    So every tier stores, checks and evicts it like any other pages.
    """

    name = "recurrent_state"
    miss_reason: MissReason = "no_snapshot"

    def __init__(
        self, spec: StateSpec, pool: PagePool, page_size: int, connector: TierConnector
    ) -> None:
        self._size, self._pool, self._connector = spec.snapshot_pages, pool, connector
        self._page_size, self._rolling_interval = page_size, spec.rolling_interval
        labels = (f"state {spec.layout} {part}".encode() for part in range(self._size))
        self._masks = [int.from_bytes(hashlib.sha256(label).digest()) for label in labels]
        # In a long document, snapshots take at most half as much room as its KV.
        self._interval = max(_MIN_INTERVAL_TOKENS // page_size, 1 << self._size.bit_length() + 1)
        self._of: dict[Sequence, _Snapshots] = {}

    def num_in_use(self, sequence: Sequence) -> int:
        """Its state is in a slot of the worker's, which is as large as a snapshot."""
        return self._size

    def admit(self, sequence: Sequence, num_pages: int) -> int:
        found = ((end, self._find(sequence, end)) for end in range(num_pages, 0, -1))
        end, pages = next((each for each in found if each[1]), (0, []))
        self._pool.hold(pages)
        self._of[sequence] = _Snapshots(end, pages)
        return end

    def probes(self, sequence: Sequence, pages: range) -> list[bytes]:
        return [_masked(sequence.page_hashes.keys[index], self._masks[-1]) for index in pages]

    def start_fetch(self, sequence: Sequence, end: int) -> list[PageRef] | None:
        own = self._of[sequence]
        if pages := self._find(sequence, end):
            self._pool.hold(pages)
            own.fetching = pages
            return []
        if self._pool.available < self._size:
            return None
        own.fetching = self._pool.allocate(self._size)
        return self._refs(sequence, end, own.fetching)

    def end_fetch(self, sequence: Sequence, end: int, succeeded: bool) -> None:
        own = self._of[sequence]
        if succeeded:
            own.hit, own.restored, own.fetching = end, own.fetching, own.restored
        self._pool.release(own.fetching)

    def fit_chunk(self, sequence: Sequence, num_tokens: int) -> int:
        """A chunk ends where a snapshot is to be taken."""
        own = self._of[sequence]
        if own.planned is None:
            own.planned = self._plan(sequence, own.hit)
        if not own.planned:
            return num_tokens
        return min(num_tokens, own.planned[-1] * self._page_size - sequence.num_computed_tokens)

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        own, end = self._of[sequence], sequence.num_computed_tokens
        if chunk.start == own.hit * self._page_size:
            chunk.restore_from = own.restored
        if own.planned and end == own.planned[-1] * self._page_size:
            chunk.snapshot_to = own.taken[own.planned.pop()] = self._spare_pages(sequence)
        next_saved = end + -end % self._rolling_interval
        if chunk.do_sample and next_saved < sequence.max_computed_tokens:
            chunk.rolling_snapshot_to = own.rolling = self._spare_pages(sequence)
            own.first_decode = end

    def on_written(self, sequence: Sequence, pages: range) -> None:
        own = self._of[sequence]
        if own.restored:
            for position in self._branch_points(sequence):  # a later prompt may still need these
                if 0 < position < own.hit:
                    self._publish(sequence, position, [], is_hit=True)
            self._publish(sequence, own.hit, own.restored, is_hit=True)
            own.restored = []
        for position in [position for position in own.taken if position <= pages.stop]:
            if taken := own.taken.pop(position):
                self._publish(sequence, position, taken)

    def free(self, sequence: Sequence) -> None:
        own, interval = self._of[sequence], self._rolling_interval
        saved = (sequence.num_computed_tokens - 1) // interval * interval
        published = sequence.num_published_pages * self._page_size
        if own.rolling and own.first_decode <= saved <= published:
            self._publish(sequence, saved // self._page_size, own.rolling)
            own.rolling = []
        for pages in (own.restored, own.rolling, *own.taken.values()):
            self._pool.release(pages)
        del self._of[sequence]

    def _plan(self, sequence: Sequence, hit: int) -> list[int]:
        """Where later prompts are likely to branch, and where this one did from what was cached."""
        last = (len(sequence.tokens) - 1) // self._page_size
        wanted = {*(self._branch_points(sequence) or [last]), sequence.num_hit_pages}
        wanted |= {*range(self._interval, last, self._interval)}
        planned = [hit]
        for position in sorted(wanted) if sequence.cacheable else ():
            if position <= last and (position - planned[-1]) * self._page_size >= _MIN_GAP_TOKENS:
                planned.append(position)
        return planned[:0:-1]

    def _branch_points(self, sequence: Sequence) -> list[int]:
        return [token // self._page_size for token in sequence.core_request.branch_points]

    def _spare_pages(self, sequence: Sequence) -> list[int]:
        """Room for a snapshot, unless the running requests need it to grow."""
        has_room = self._pool.available >= self._size + len(self._of)
        return self._pool.allocate(self._size) if has_room and sequence.cacheable else []

    def _keys(self, sequence: Sequence, end: int) -> list[bytes]:
        return [_masked(sequence.page_hashes.keys[end - 1], mask) for mask in self._masks]

    def _find(self, sequence: Sequence, end: int) -> list[int]:
        """Its last page is written last and evicted first, so that one is looked for first."""
        if self._pool.find(_masked(sequence.page_hashes.keys[end - 1], self._masks[-1])) is None:
            return []
        pages = self._pool.find_prefix(self._keys(sequence, end))
        return pages if len(pages) == self._size else []

    def _refs(self, sequence: Sequence, end: int, pages: list[int]) -> list[PageRef]:
        priority, penalty = sequence.eviction_priority, self._penalty(sequence, end)
        host, disk = priority.score("host", end) - penalty, priority.score("disk", end) - penalty
        keys, hint = self._keys(sequence, end), priority.hint(end - 1)
        places = zip(keys, pages or [-1] * self._size, [b"", *keys[:-1]], strict=True)
        tenant = sequence.page_hashes.tenant
        return [
            PageRef(key, page, host - STEP * part, disk - STEP * part, hint, None, parent, tenant)
            for part, (key, page, parent) in enumerate(places)
        ]

    def _penalty(self, sequence: Sequence, end: int) -> float:
        """A snapshot saves only the pages since the one before it."""
        gap = max(1, end - self._of[sequence].latest)
        return _SECONDS_PER_HALVING * math.log2(1 + self._size / gap)

    def _publish(
        self, sequence: Sequence, end: int, pages: list[int], is_hit: bool = False
    ) -> None:
        """Cache a snapshot's pages and let go of them. With none, only raise its scores."""
        if sequence.cacheable:
            refs = self._refs(sequence, end, pages)
            score = sequence.eviction_priority.score("device", end) - self._penalty(sequence, end)
            on_device = pages or self._find(sequence, end)
            for part, (page, ref) in enumerate(zip(on_device, refs, strict=False)):
                self._pool.publish(page, ref.key, score - STEP * part, ref.hint, ref.tenant)
            self._connector.write_through(refs, num_hits=len(refs) * is_hit)
            self._of[sequence].latest = end
        self._pool.release(pages)


def _masked(key: bytes, mask: int) -> bytes:
    return (int.from_bytes(key) ^ mask).to_bytes(len(key))
