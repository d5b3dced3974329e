"""Merging the ranks' replies to one message into the reply that one device would give."""

from collections.abc import Sequence
from dataclasses import fields
from functools import reduce
from typing import Any, get_args

from msgspec.structs import replace

from engine.errors import EngineError
from engine.protocol import messages as m
from engine.protocol.stats import Stats, total_stats
from tiers.pages import MissDiagnosis, Tier

_NEAREST_FIRST = [*get_args(Tier), None]

# A page is cached, stored or loaded only when all its shards are. Other counts take the maximum.
_MIN_FIELDS = ("capacity_pages", "cached_pages", "stored_pages", "loaded_pages", "lent_pages")
_SUM_FIELDS = ("damaged_pages", "faults")


def step_result(results: list[m.StepResult], num_samplers: int) -> m.StepResult:
    """Only the last `num_samplers` ranks, the last pipeline stage, sample tokens."""
    first, *others = results[-num_samplers:]
    tokens = [entry.token_id for entry in first.sampled]
    if any([entry.token_id for entry in other.sampled] != tokens for other in others):
        raise EngineError("the ranks sampled different tokens: are their devices of one kind?")
    errors = dict(item for result in results for item in result.errors.items())
    return replace(first, errors=errors)


def fetched(replies: list[m.Fetched]) -> m.Fetched:
    """A page is a hit if every rank had it, and counts as from the furthest tier that any used."""
    by_page = zip(*(reply.tiers for reply in replies), strict=False)
    tiers = [max(sources, key=_NEAREST_FIRST.index) for sources in by_page]
    misses = (MissDiagnosis(a.miss, a.shared_tokens) for a in replies if len(a.tiers) == len(tiers))
    last = max((reply.loaded_at for reply in replies), key=lambda at: max(at.values(), default=0))
    probed = min((reply.probed for reply in replies if reply.probed is not None), default=None)
    peer = next((reply.peer for reply in replies if reply.peer is not None), None)
    diagnosis = reduce(MissDiagnosis.merge, misses)
    return m.Fetched(replies[0].request_id, tiers, *diagnosis, last, probed, peer)


def command(replies: list[m.Command]) -> m.Command:
    """Raises if the ranks now differ, so that the core restarts from the earlier worker state."""
    error = next(filter(None, (reply.error for reply in replies)), None)
    if any(reply.worker_state != replies[0].worker_state for reply in replies):
        raise EngineError(f"a change reached only some ranks: {error or 'their files differ'}")
    return replace(replies[0], error=error)


def stats(parts: list[Stats], machines: Sequence[str]) -> Stats:
    whole = replace(
        parts[0],
        pages_to_device=min(part.pages_to_device for part in parts),
        pages_to_host=min(part.pages_to_host for part in parts),
        host=_merge_tier_stats([part.host for part in parts]),
        disk=_merge_tier_stats([part.disk for part in parts], **_disk_totals(parts, machines)),
        remote=_merge_tier_stats([part.remote for part in parts]),
        peer=_merge_tier_stats([part.peer for part in parts]),
    )
    if parts[0].experts is not None:
        whole.experts = {}
        for part in parts:
            for layer, own in (part.experts or {}).items():
                known = whole.experts.setdefault(layer, replace(own, tokens_by_rank=[]))
                known.tokens_by_rank += own.tokens_by_rank
    return whole


def added_stats(parts: list[Stats], machines: Sequence[str]) -> Stats:
    """Under data-parallel attention, where each rank has its own requests and whole pages."""
    whole = total_stats(parts, machines)
    for layer, total in (whole.experts or {}).items():
        by_rank = [part.experts[layer] for part in parts if part.experts]
        total.copies = by_rank[0].copies
        total.tokens_by_rank = [own.tokens_by_rank[0] for own in by_rank]
    return whole


def _merge_tier_stats(parts: list[Any], **overrides: int) -> Any:
    if parts[0] is None:
        return None
    values = {}
    for name in (field.name for field in fields(parts[0])):
        combine: Any = min if name in _MIN_FIELDS else sum if name in _SUM_FIELDS else max
        values[name] = combine(getattr(part, name) for part in parts)
    return type(parts[0])(**values | overrides)


def _disk_totals(parts: list[Stats], machines: Sequence[str]) -> dict[str, int]:
    """Count each machine's folder once, since its ranks share it. Each shard is a page there."""
    disks = [(name, part.disk) for name, part in zip(machines, parts, strict=True) if part.disk]
    folders = dict(sorted(disks, key=lambda pair: pair[1].used_bytes)).values()
    return {
        "capacity_bytes": sum(disk.capacity_bytes for disk in folders),
        "used_bytes": sum(disk.used_bytes for disk in folders),
        "written_bytes_per_day": sum(disk.written_bytes_per_day for disk in folders),
        "cached_pages": sum(disk.cached_pages for disk in folders) // len(parts),
        "evicted_pages": sum(disk.evicted_pages for _, disk in disks) // len(parts),
    }
