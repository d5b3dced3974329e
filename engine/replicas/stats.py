"""Adding up the stats of several replicas."""

from engine.protocol.stats import ReplicaStats, Stats, add_up, total_stats

PER_REQUEST_COUNTS = (
    "prompt_tokens",
    "generated_tokens",
    "cached_tokens_by_tier",
    "saved_prefill_seconds",
)
"""Prefill replicas are left out of these totals, or their requests would count twice."""


def aggregate_stats(replicas: list[ReplicaStats]) -> Stats:
    """At least one replica must have answered."""
    answered = [(replica, replica.stats) for replica in replicas if replica.stats]
    decoders = [stats for replica, stats in answered if replica.role != "prefill"]
    whole = total_stats([stats for _, stats in answered], [each.machine for each, _ in answered])
    for name in PER_REQUEST_COUNTS if decoders else ():
        setattr(whole, name, add_up([getattr(stats, name) for stats in decoders]))
    whole.replicas = replicas
    return whole
