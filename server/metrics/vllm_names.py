"""The same counts under vLLM's names, for the autoscalers and gateways that read those."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from engine.protocol.stats import Stats


def vllm_metrics(stats: Stats) -> Iterator[Metric]:
    """With replicas, these are their totals."""
    device = stats.device
    usage = device.held_pages / device.capacity_pages if device.capacity_pages else 0.0
    for name, meaning, value in (
        ("num_requests_running", "Requests that hold device pages", stats.running),
        ("num_requests_waiting", "Requests that wait for a turn", stats.queued),
        ("kv_cache_usage_perc", "The share of the device's pages in use, from 0 to 1", usage),
        ("gpu_cache_usage_perc", "The same, under its earlier name", usage),
    ):
        yield GaugeMetricFamily(f"vllm:{name}", meaning, float(value))
    for name, meaning, value in (
        ("prompt_tokens", "Prompt tokens, reused or not", stats.prompt_tokens),
        ("generation_tokens", "Tokens of replies", stats.generated_tokens),
        ("prefix_cache_queries", "Prompt tokens looked up", stats.prompt_tokens),
        ("prefix_cache_hits", "Prompt tokens reused", sum(stats.cached_tokens_by_tier.values())),
        ("num_preemptions", "Requests sent back to the queue", stats.preemptions),
    ):
        yield CounterMetricFamily(f"vllm:{name}", meaning, float(value))
    sizes = {"block_size": stats.page_tokens, "num_gpu_blocks": device.capacity_pages}
    info = GaugeMetricFamily("vllm:cache_config_info", "The device's pages", labels=list(sizes))
    info.add_metric(list(map(str, sizes.values())), 1)
    yield info
