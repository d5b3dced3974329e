"""Gives sequences their device pages: cached there, fetched from a lower tier, or empty."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import astuple
from functools import partial

import numpy as np

from engine.ipc.mailbox import Address
from engine.protocol.chunk import Chunk
from engine.protocol.messages import Fetch, Fetched, FetchGroup, ToTiers
from engine.protocol.model_info import StateSpec, WindowSpec
from engine.protocol.stats import GroupStats
from engine.scheduler.backfill import Backfill
from engine.scheduler.cache_group import CacheGroup
from engine.scheduler.cache_metrics import CacheMetrics
from engine.scheduler.ghost_entries import Fingerprints
from engine.scheduler.sequence import Sequence
from engine.scheduler.sliding_window import SlidingWindow
from engine.scheduler.state_snapshots import StateSnapshots
from engine.scheduler.tier_connector import TierConnector, page_refs
from tiers.pages import MemoryStats, Placement, Tier
from tiers.pool import PagePool


class PrefixCache:
    """`capacities` gives each tier's size in pages.

    When several requests share a prefix that is not cached, the first computes it. The others
    wait until its pages are published, and then hit them.
    """

    def __init__(
        self,
        root: bytes,
        page_size: int,
        page_bytes: int,
        capacities: Mapping[Tier, int],
        tiers: Address[ToTiers],
        clock: Callable[[], float] = time.time,
        group: WindowSpec | StateSpec | None = None,
    ) -> None:
        self.root, self.page_size, self.page_bytes = root, page_size, page_bytes
        self.capacities, self.clock = capacities, clock
        self._parts_per_page = 1 + (group.tables if isinstance(group, WindowSpec) else 0)
        self.pool = PagePool(capacities["device"] * self._parts_per_page, clock=clock)
        self.metrics = CacheMetrics(page_size, capacities)
        lower = {tier for tier, pages in capacities.items() if pages} - {"device"}
        lower |= capacities.keys() & {"remote", "peer"}  # whose sizes are not known
        self.connector = TierConnector(self.pool, tiers, bool(lower))
        self.group = CacheGroup()
        if isinstance(group, WindowSpec):
            self.group = SlidingWindow(group, self.pool, page_size)
        elif group:
            self.group = StateSnapshots(group, self.pool, page_size, self.connector)
        self.backfill = Backfill(page_size, self.connector, self.metrics)
        self.on_published: Callable[[Sequence, range], None] | None = None
        self._has_group = group is not None
        self._computing: dict[bytes, Sequence] = {}  # who is computing each unpublished page
        self._fetching_group: dict[Sequence, tuple[Fetched, int, int]] = {}

    def device_stats(self) -> MemoryStats:
        """In whole pages, however the device splits them."""
        return MemoryStats(*(-(-n // self._parts_per_page) for n in astuple(self.pool.stats())))

    def group_stats(self, running: Collection[Sequence]) -> dict[str, GroupStats]:
        part_bytes = self.page_bytes // self._parts_per_page
        held = len({page for sequence in running for page in sequence.pages})
        groups = {"full_attention": GroupStats(held * part_bytes)}
        if self._has_group:
            own = sum(map(self.group.num_in_use, running)) * part_bytes
            groups[self.group.name] = GroupStats(own, self.metrics.recomputed_for_group)
        return groups

    def is_blocked(self, sequence: Sequence) -> bool:
        """Whether another sequence is computing the next page that this one needs."""
        return sequence.waiting_for_key in self._computing

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def footprint(self, num_tokens: np.ndarray) -> np.ndarray:
        """All the device pages that sequences of these lengths need, their group's included."""
        num_pages = -(-num_tokens // self.page_size)
        return num_pages + self.group.footprint(num_pages)

    def lookup(self, sequence: Sequence) -> tuple[list[int], range]:
        """The device pages that it would hit, and the positions of the rest that it could reuse."""
        # The last token is always computed, because its logits are needed.
        count = 0 if sequence.needs_prompt_states else (len(sequence.tokens) - 1) // self.page_size
        keys = sequence.page_hashes.extend(sequence.tokens, count)[:count]
        hits = self.pool.find_prefix(keys)
        return hits, range(len(hits), count)

    def pages_left_after(self, sequence: Sequence, hits: list[int]) -> int:
        """How many pages would still be available if it were admitted."""
        needed = int(self.footprint(np.array(len(sequence.tokens)))) - len(hits)
        return self.pool.available - self.pool.count_evictable(hits) - needed

    def allocate(self, sequence: Sequence, headroom: int, num_busy: int = 0) -> bool:
        """Give a sequence pages for all its tokens, if that leaves `headroom` pages available.

        `num_busy` other requests are sharing the device's steps.
        """
        hits, missing = self.lookup(sequence)
        sequence.waiting_for_key = sequence.page_hashes.keys[len(hits)] if missing else None
        if self.is_blocked(sequence) or self.pages_left_after(sequence, hits) < headroom:
            return False
        sequence.admitted_at = self.clock()
        self.pool.hold(hits)
        sequence.pages = hits + self.pool.allocate(self.pages_for(len(sequence.tokens)) - len(hits))
        end = self.group.admit(sequence, len(hits))
        sequence.num_hit_pages, sequence.num_computed_tokens = len(hits), end * self.page_size
        fingerprints = Fingerprints(self.root, sequence.core_request, self.page_size)
        sequence.fingerprints, sequence.num_device_hits = fingerprints, len(hits)
        if sequence.cacheable:
            for key in sequence.page_hashes.keys[len(hits) :]:
                self._computing.setdefault(key, sequence)
        if self.connector.has_tiers and end < missing.stop:
            refs = page_refs(sequence, missing, sequence.pages.__getitem__)
            probes = self.group.probes(sequence, range(end, missing.stop))
            cost = 0 if _awaits_tower(sequence) else self.metrics.recompute_seconds(num_busy)
            fetch = Fetch(sequence.request_id, refs, cost, probes)
            fetch.may_split = self._may_split(sequence)
            fetch.prompt = fingerprints.of_prompt(sequence.tokens, missing.stop)
            fetch.tenant = sequence.page_hashes.tenant
            sequence.waiting_for_fetch = True
            self.connector.send(fetch)
        else:
            self._start(sequence, Fetched(sequence.request_id, [], None))
        return True

    def on_fetched(self, sequence: Sequence, result: Fetched) -> None:
        """First come the pages of full attention, and then what the group needs at their end."""
        if pending := self._fetching_group.pop(sequence, None):
            first, end, count = pending
            self._end_group_fetch(sequence, first, end, succeeded=len(result.tiers) == count)
            return
        if result.num_arriving:
            self.connector.hold(sequence.pages[sequence.num_hit_pages :][: result.num_arriving])
        sequence.num_hit_pages += len(result.tiers)
        start, end = sequence.num_computed_tokens // self.page_size, sequence.num_hit_pages
        if result.probed is not None:
            end = start + result.probed
        refs = self.group.start_fetch(sequence, end) if end > start else None
        if refs is None:
            self._start(sequence, result)
        elif refs:
            self._fetching_group[sequence] = result, end, len(refs)
            self.connector.send(FetchGroup(sequence.request_id, refs, result.peer))
        else:
            self._end_group_fetch(sequence, result, end, succeeded=True)

    def fit_chunk(self, sequence: Sequence, num_tokens: int) -> int:
        """Make room for a chunk, and return how many of its tokens may be scheduled now."""
        return self.group.fit_chunk(sequence, self.backfill.fit_chunk(sequence, num_tokens))

    def on_scheduled(self, sequence: Sequence, chunk: Chunk) -> None:
        self.group.describe(sequence, chunk)
        self.backfill.advance(sequence)
        if sequence.core_request.for_peer and sequence.cacheable:
            end = (chunk.start + len(chunk.tokens)) // self.page_size
            start = chunk.start // self.page_size
            filled = enumerate(sequence.page_hashes.keys[start:end], start)
            chunk.pages_for_peer = [(key, self.group.placement(sequence, n)) for n, key in filled]

    def publish(self, sequence: Sequence, num_written_tokens: int) -> None:
        """Let other requests find the pages that are full, and send them to the lower tiers."""
        end = min(num_written_tokens, len(sequence.tokens)) // self.page_size
        if not (pages := range(sequence.num_published_pages, end)):
            return
        if sequence.cacheable:
            self._publish(sequence, pages)
        else:
            self._stop_computing(sequence)
        sequence.num_published_pages = end
        self.group.on_written(sequence, pages)

    def hold_for_peer(self, keys: list[bytes]) -> list[Placement]:
        placements = list(self.group.placements_for_peer(keys, self.pool.find_prefix(keys)))
        self.connector.hold(placements)
        return placements

    def free(self, sequence: Sequence) -> None:
        """Take back a sequence's pages. No step or fetch may be using them."""
        self._stop_computing(sequence)
        self.backfill.end(sequence)
        self.group.free(sequence)
        self.connector.flush()
        self.pool.release(sequence.pages + sequence.duplicates)
        sequence.pages, sequence.duplicates, sequence.fingerprints = [], [], None
        sequence.num_computed_tokens = sequence.num_published_pages = sequence.num_stored_pages = 0

    def clear(self, tenant: bytes | None) -> None:
        self.pool.clear(tenant)
        self._computing = {key: by for key, by in self._computing.items() if by.cacheable}

    def _may_split(self, sequence: Sequence) -> bool:
        """A group's memory cannot skip pages."""
        return not (self._has_group or _awaits_tower(sequence))

    def _end_group_fetch(
        self, sequence: Sequence, result: Fetched, end: int, succeeded: bool
    ) -> None:
        self.group.end_fetch(sequence, end, succeeded)
        if succeeded:
            sequence.num_computed_tokens = end * self.page_size
        self._start(sequence, result)

    def _start(self, sequence: Sequence, result: Fetched) -> None:
        """The hit's leading pages are settled."""
        sequence.waiting_for_fetch = False
        if result.split:
            self.backfill.start(sequence, result, result.split)
        else:
            self.metrics.record_lookup(sequence, result, self.group.miss_reason)

    def _publish(self, sequence: Sequence, pages: range) -> None:
        sequence.page_hashes.extend(sequence.tokens, pages.stop)
        placement = partial(self.group.placement, sequence)
        known = range(pages.start, min(max(sequence.num_device_hits, pages.start), pages.stop))
        refs = page_refs(sequence, known, placement)  # whose fingerprints have been recorded
        refs += page_refs(sequence, range(known.stop, pages.stop), placement, sequence.fingerprints)
        for index, ref in enumerate(refs, pages.start):
            page, score = sequence.pages[index], sequence.eviction_priority.score("device", index)
            first = self.pool.publish(page, ref.key, score, ref.hint, ref.tenant, ref.parent)
            if first != page:
                self.pool.hold([first])
                sequence.duplicates.append(first)
            self._computing.pop(ref.key, None)
            self.metrics.ghost_entries.add(ref.key, ref.fingerprint)
        if self.on_published:
            self.on_published(sequence, pages)
        num_stored = max(sequence.num_hit_pages, sequence.num_stored_pages)
        self.connector.write_through(refs, num_hits=max(0, num_stored - pages.start))

    def _stop_computing(self, sequence: Sequence) -> None:
        for key in sequence.page_hashes.keys[sequence.num_published_pages :]:
            if self._computing.get(key) is sequence:
                del self._computing[key]


def _awaits_tower(sequence: Sequence) -> bool:
    """If so, stored pages are always loaded: a prefill's price does not include the tower."""
    start = sequence.num_computed_tokens
    return any(item.needs_tower and item.end > start for item in sequence.core_request.media)
