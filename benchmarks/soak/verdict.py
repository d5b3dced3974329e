"""What was seen in a mixed run, and the bounds that it must keep."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.soak.clients import Tally
from benchmarks.soak.findings import Finding
from benchmarks.soak.protocols import PROTOCOLS

KINDS = [f"{each.name}, {form}" for each in PROTOCOLS for form in ("whole", "streamed")]
WATCHED = ["frontend", "core", "HTTP worker 1", "HTTP worker 2"]
_MOST_GROWTH = 2  # per cent


@dataclass
class Record:
    seconds: float = 0
    capacity: float = 0
    tally: Tally = field(default_factory=Tally)
    offered: int = 0
    core_kills: int = 0
    restarts: int = 0
    worker_kills: int = 0
    worker_restarts: int = 0
    store_outages: int = 0
    """Those that the server reported."""
    right_in_outages: int = 0
    migrated_under_load: int = 0
    kills_in_migration: int = 0
    unmigrated_pages: int = 0
    lost_old_pages: int = 0
    memory: dict[str, list[int]] = field(default_factory=dict)
    held: str = ""
    """What kept the server from being idle at the end."""
    connections: int = 0
    orphans: int = 0
    log: str = ""
    exit_code: int = 0


def judge(record: Record) -> Iterator[Finding]:
    yield Finding("capacity, requests/s", record.capacity)
    yield Finding("offered, requests/s", record.offered / record.seconds, 1.8 * record.capacity)
    # A run in which some trouble never arose says nothing about that trouble.
    for name, count in troubles(record).items():
        yield Finding(name, count, at_least=1)
    yield from _flaws(record)
    unwatched = [name for name in WATCHED if name not in record.memory]
    yield Finding("processes not watched", len(unwatched), None, 0, ", ".join(unwatched))
    for name, samples in record.memory.items():
        yield _growth(name, samples)


def troubles(record: Record) -> dict[str, int]:
    """How often each happened."""
    tally, right = record.tally, record.tally.right
    tiers = "device", "host", "disk", "remote"
    return {
        "replies equal to their reference": right["all"],
        **{f"of those, {kind}": right[kind] for kind in KINDS},
        "of those, with previous_response_id": right["continued"],
        "of those, in flight at a core's kill": right["across a kill"],
        "of those, asked again after a worker's kill": right["retried"],
        "of those, while the remote store was dead": record.right_in_outages,
        "of those, met a damaged page": tally.miss_reasons["damaged"],
        "of those, lacked a snapshot of recurrent state": tally.miss_reasons["no_snapshot"],
        **{f"their tokens from the {tier} tier": tally.cached_tokens[tier] for tier in tiers},
        "turned away with 429": tally.outcomes["turned away"],
        "clients that hung up": tally.outcomes["left"],
        "bad requests refused": tally.outcomes["refused"],
        "core kills": record.core_kills,
        "version 1 pages migrated under load": record.migrated_under_load,
        "core kills with the migration under way": record.kills_in_migration,
        "HTTP worker kills": record.worker_kills,
        "deaths of the remote store": record.store_outages,
        "returns after which it gave hits": sum(n > 0 for n in +tally.remote_tokens),
    }


def _flaws(record: Record) -> Iterator[Finding]:
    tally = record.tally
    faults = "; ".join(f"{count} x {fault}" for fault, count in tally.faults.most_common(5))
    errors = sum(count for status, count in tally.statuses.items() if status >= 500)
    _, *tracebacks = record.log.split("Traceback")
    yield Finding("requests that ended wrongly", tally.faults.total(), at_most=0, detail=faults)
    yield Finding("5xx replies", errors, at_most=0)
    yield Finding("tracebacks logged", len(tracebacks), None, 0, "".join(tracebacks[:1])[:2000])
    yield Finding("core restarts without a kill", record.restarts - record.core_kills, 0, 0)
    extra = record.worker_restarts - record.worker_kills
    yield Finding("HTTP worker restarts without a kill", extra, 0, 0)
    yield Finding("version 1 pages lost", record.lost_old_pages, at_most=0)
    yield Finding("version 1 pages not migrated", record.unmigrated_pages, at_most=0)
    yield Finding("busy or holding pages at idle", int(bool(record.held)), None, 0, record.held)
    yield Finding("connections open at idle", record.connections, at_most=0)
    yield Finding("processes left behind", record.orphans, at_most=0)
    yield Finding("exit code", record.exit_code, 0, 0)


def _growth(name: str, samples: list[int]) -> Finding:
    """From the median of the first tenth of the samples to that of the last."""
    tenth = max(1, len(samples) // 10)
    first, last = (statistics.median(part) / 2**20 for part in (samples[:tenth], samples[-tenth:]))
    growth, detail = 100 * (last / first - 1), f"{first:.1f} to {last:.1f} MiB"
    return Finding(f"memory growth of {name}, %", growth, at_most=_MOST_GROWTH, detail=detail)
