"""The engine's counts at one moment, as Prometheus metrics."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from engine.errors import Unavailable
from engine.frontend.primary import PrimaryFrontend
from engine.protocol.latency import Histogram, Latencies
from engine.protocol.stats import ReplicaStats, Stats
from server.metrics.vllm_names import vllm_metrics

CORE_SECONDS = 2.0
"""How long to wait for the core's stats. If it hangs, the other metrics are still served."""

_COUNTED_BY_DECODE = {
    f"kvtier_{name}"
    for name in ("prompt_tokens", "generated_tokens", "tier_hit_tokens", "saved_prefill_seconds")
}


async def read_metrics(*frontends: PrimaryFrontend, vllm: bool = False) -> CollectorRegistry:
    """With several models, every series has a `model` label. `vllm` adds vLLM's names."""
    metrics, *others = await asyncio.gather(*(_of_model(one, vllm) for one in frontends))
    if others:
        names = (frontend.model_names[0] for frontend in frontends)
        metrics = _labelled("model", dict(zip(names, [metrics, *others], strict=True)))
    registry = CollectorRegistry()
    registry.register(_Reading(metrics))
    return registry


async def _of_model(frontend: PrimaryFrontend, vllm: bool) -> list[Metric]:
    stats = None
    with contextlib.suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(CORE_SECONDS):
            stats = await frontend.stats()
    metrics = list(_of_frontend(frontend, up=stats is not None and frontend.healthy))
    if stats and stats.replicas:
        metrics += _of_replicas(stats.replicas)
    elif stats:
        metrics += [*_of_scheduler(stats), *_of_tiers(stats)]
    if stats and vllm:
        metrics += _labelled("model_name", {frontend.model_names[0]: _as_vllm(stats)})
    return metrics


class _Reading(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _of_frontend(frontend: PrimaryFrontend, up: bool) -> Iterator[Metric]:
    first, later = frontend.latencies.first_token, frontend.latencies.inter_token
    yield _gauge("up", "1 while the core answers and makes progress", up)
    yield _counter("core_restarts", "Cores that were replaced", frontend.core_restarts)
    yield _histogram("first_token_seconds", "From joining the queue to the first token", first)
    yield _histogram("inter_token_seconds", "From one token of a reply to the next", later)


def _as_vllm(stats: Stats) -> list[Metric]:
    latencies = stats.latencies or Latencies()
    return [
        *vllm_metrics(stats),
        _histogram(
            "time_to_first_token_seconds", "To the first token", latencies.first_token, "vllm:"
        ),
        _histogram("inter_token_latency_seconds", "Between tokens", latencies.inter_token, "vllm:"),
    ]


def _of_replicas(replicas: list[ReplicaStats]) -> list[Metric]:
    """Label each replica's series, rather than sum them: a total would fall at each restart."""
    by_replica = {
        str(replica.replica): [
            metric
            for metric in _of_replica(replica)
            if replica.role != "prefill" or metric.name not in _COUNTED_BY_DECODE
        ]
        for replica in replicas
    }
    return _labelled("replica", by_replica)


def _labelled(name: str, by_value: Mapping[str, list[Metric]]) -> list[Metric]:
    """Merge several sources' metrics, told apart by a label."""
    families: dict[str, Metric] = {}
    for value, metrics in by_value.items():
        for metric in metrics:
            label = {name: value}
            family = Metric(metric.name, metric.documentation, metric.type)
            families.setdefault(metric.name, family).samples += [
                sample._replace(labels=sample.labels | label) for sample in metric.samples
            ]
    return list(families.values())


def _of_replica(replica: ReplicaStats) -> Iterator[Metric]:
    yield _gauge("replica_up", "1 while it is given requests", replica.state == "serving")
    yield _gauge("replica_prefill", "1 if it only computes prompts", replica.role == "prefill")
    yield _counter("replica_restarts", "Its cores that were replaced", replica.core_restarts)
    if replica.stats:
        yield from _of_scheduler(replica.stats)
        yield from _of_tiers(replica.stats)


def _of_scheduler(stats: Stats) -> Iterator[Metric]:
    yield _gauge("requests_running", "Requests that hold device pages", stats.running)
    yield _gauge("requests_queued", "Requests that wait for a turn", stats.queued)
    yield _counter("preemptions", "Requests sent back to the queue", stats.preemptions)
    yield _counter("steps", "Forward passes", stats.steps)
    yield _counter("busy_seconds", "Time spent in forward passes", stats.busy_seconds)
    yield _counter("prompt_tokens", "Prompt tokens, reused or not", stats.prompt_tokens)
    yield _counter("drafted_tokens", "Drafts that the model checked", stats.drafted_tokens)
    yield _counter("accepted_tokens", "Drafts that were right", stats.accepted_tokens)
    yield _counter("computed_tokens", "Tokens that went through the model", stats.computed_tokens)
    yield _counter("generated_tokens", "Tokens of replies", stats.generated_tokens)
    meaning = "What computing the reused tokens would have taken"
    yield _counter("saved_prefill_seconds", meaning, stats.saved_prefill_seconds)


def _of_tiers(stats: Stats) -> Iterator[Metric]:
    page, disk = stats.page_bytes, stats.disk
    memory = {"device": stats.device} | ({"host": stats.host} if stats.host else {})
    capacity = {name: tier.capacity_pages * page for name, tier in memory.items()}
    used = {name: tier.cached_pages * page for name, tier in memory.items()}
    held = {name: tier.held_pages * page for name, tier in memory.items()}
    evicted = {name: tier.evicted_pages for name, tier in memory.items()}
    read = {"host": stats.pages_to_device * page} if stats.host else {}
    written = {"host": stats.pages_to_host * page} if stats.host else {}
    if disk:
        capacity["disk"], used["disk"] = disk.capacity_bytes, disk.used_bytes
        evicted["disk"] = disk.evicted_pages
    stores = {name: tier for name, tier in (("disk", disk), ("remote", stats.remote)) if tier}
    read |= {name: tier.loaded_pages * page for name, tier in stores.items()}
    written |= {name: tier.stored_pages * page for name, tier in stores.items()}
    faults = {name: tier.faults for name, tier in stores.items()}
    damaged = {name: tier.damaged_pages for name, tier in stores.items()}
    if peer := stats.peer:
        read["peer"], written["peer"] = peer.loaded_pages * page, peer.lent_pages * page
        faults["peer"], damaged["peer"] = peer.faults, peer.damaged_pages
    yield _gauge("tier_capacity_bytes", "The size of the tier", capacity)
    yield _gauge("tier_used_bytes", "Pages that a prompt can reuse", used)
    yield _gauge("tier_held_bytes", "Pages that a request or a transfer is using", held)
    yield _counter("tier_hit_tokens", "Prompt tokens reused", stats.cached_tokens_by_tier)
    yield _counter("tier_read_bytes", "Pages copied to the tier above", read)
    yield _counter("tier_written_bytes", "Pages copied from the tier above", written)
    yield _counter("tier_evicted_pages", "Pages dropped to make room", evicted)
    if faults:  # memory cannot fail while the core lives
        yield _counter("tier_faults", "Reads and writes that failed", faults)
        yield _counter("tier_damaged_pages", "Pages found corrupt", damaged)
    if stores:
        skipped = {name: tier.skipped_pages for name, tier in stores.items()}
        pending = {name: tier.pending_pages for name, tier in stores.items()}
        failing = {name: tier.failing for name, tier in stores.items()}
        yield _counter("tier_skipped_pages", "Pages not written", skipped)
        yield _gauge("tier_pending_pages", "Pages yet to be written", pending)
        yield _gauge("tier_failing", "1 while faults keep it out of use", failing)


_Value = float | Mapping[str, float]
"""One number, or one for each tier."""


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, value: _Value
) -> Metric:
    if not isinstance(value, Mapping):
        return kind(f"kvtier_{name}", meaning, float(value))
    family = kind(f"kvtier_{name}", meaning, labels=["tier"])
    for tier, number in value.items():
        family.add_metric([tier], float(number))
    return family


_gauge = partial(_family, GaugeMetricFamily)
_counter = partial(_family, CounterMetricFamily)


def _histogram(name: str, meaning: str, waits: Histogram, prefix: str = "kvtier_") -> Metric:
    bounds = [*map(str, waits.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(waits.counts), strict=True))
    return HistogramMetricFamily(prefix + name, meaning, buckets, waits.seconds)
