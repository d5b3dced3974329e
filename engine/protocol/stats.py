"""What `GET /stats` gives."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec

from engine.protocol.latency import Latencies
from tiers.pages import DiskStats, MemoryStats, MissReason, PeerStats, RemoteStats


class ExpertStats(msgspec.Struct):
    """The expert load of one layer. A token counts once for each expert that it is sent to."""

    tokens: list[int]
    copies: list[int]
    """How many ranks have each expert."""
    tokens_by_rank: list[int]


class GroupStats(msgspec.Struct):
    """One kind of layer memory."""

    held_bytes: int
    """What running requests use of the device."""
    recomputed_tokens: int = 0
    """Those that matched pages of full attention, but that this group could not serve."""


class RecentRequest(msgspec.Struct):
    """How a prompt fared in the cache. It has none of its text."""

    time: float
    prompt_tokens: int
    cached_tokens_by_tier: dict[str, int]
    cache_miss_reason: MissReason | None
    cache_miss_token: int | None
    first_token_seconds: float


class Stats(msgspec.Struct):
    running: int
    queued: int
    steps: int
    busy_seconds: float
    preemptions: int
    computed_tokens: int
    generated_tokens: int
    cached_tokens_by_tier: dict[str, int]
    page_tokens: int
    page_bytes: int
    device: MemoryStats
    prompt_tokens: int = 0
    saved_prefill_seconds: float = 0.0
    tower_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    pages_to_device: int = 0
    pages_to_host: int = 0
    core_restarts: int = 0
    latencies: Latencies | None = None
    recent_requests: list[RecentRequest] = []
    cache_groups: dict[str, GroupStats] = {}
    host: MemoryStats | None = None
    disk: DiskStats | None = None
    remote: RemoteStats | None = None
    peer: PeerStats | None = None
    experts: dict[str, ExpertStats] | None = None
    """The expert load of each layer, under expert parallelism."""
    replicas: "list[ReplicaStats] | None" = None
    """With several replicas, each of them. The other counts are then their totals."""


class ReplicaStats(msgspec.Struct):
    replica: int
    role: str
    state: str
    machine: str
    core_restarts: int
    stats: Stats | None
    """The replica's own stats, or None if it did not answer."""


def total_stats(parts: list[Stats], machines: Sequence[str]) -> Stats:
    """The sum over schedulers that have pages of their own, each on one of `machines`."""
    whole: Stats = add_up(parts)
    whole.page_tokens, whole.page_bytes = parts[0].page_tokens, parts[0].page_bytes
    if whole.disk:
        # Those of one machine share a folder. The one that wrote last knows its size.
        disks = [(name, part.disk) for name, part in zip(machines, parts, strict=True) if part.disk]
        folders = add_up(list(dict(sorted(disks, key=lambda pair: pair[1].used_bytes)).values()))
        shared = ("capacity_bytes", "used_bytes", "cached_pages", "written_bytes_per_day")
        whole.disk = dataclasses.replace(whole.disk, **{n: getattr(folders, n) for n in shared})
    return whole


def add_up(values: list[Any]) -> Any:
    """Add numbers at any depth of nesting. For a string, keep the first."""
    match values := [value for value in values if value is not None]:
        case [bool(), *_]:
            return any(values)
        case [int() | float(), *_]:
            return sum(values)
        case [dict(), *_]:
            keys = dict.fromkeys(key for value in values for key in value)
            return {key: add_up([value.get(key) for value in values]) for key in keys}
        case [list(), *_]:
            return [add_up(list(column)) for column in zip(*values, strict=False)]
        case [msgspec.Struct() as first, *_]:
            return type(first)(**add_up(list(map(msgspec.structs.asdict, values))))
        case [first, *_] if dataclasses.is_dataclass(first):
            return values[0].__class__(**add_up(list(map(vars, values))))
    return values[0] if values else None
