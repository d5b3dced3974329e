"""Comparing by interleaved runs, since only neighbouring runs agree on a shared machine."""

import json
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.load import ShortReply

Row = dict[str, Any]


def alternate(
    measure: Callable[[str], float], names: list[str], rounds: int, between: Callable[[], object]
) -> list[list[float]]:
    """The results for each server or variant, without a first round that warms it up."""
    results: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[:: -1 if turn % 2 else 1]:
            try:
                results[name].append(measure(name))
            except ShortReply:  # llama.cpp now and then ends a reply at invalid UTF-8
                results[name].append(measure(name))
            between()
    return [values[1:] for values in results.values()]


def compare(name: str, unit: str, ours: list[float], theirs: list[float] | None = None) -> Row:
    """Medians, and the geometric mean of paired ratios with two standard errors either side."""
    row: Row = {"workload": name, "unit": unit, "ours": statistics.median(ours)}
    if theirs:
        logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
        mean = statistics.fmean(logs)
        margin = 2 * statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else 0
        row |= {"other": statistics.median(theirs), "ratio": math.exp(mean)}
        row |= {"ratio_low": math.exp(mean - margin), "ratio_high": math.exp(mean + margin)}
    return row


def show(rows: Iterable[Row], as_json: bool) -> None:
    for row in rows:
        numbers = (f"{name} {value:.4g}" for name, value in row.items() if isinstance(value, float))
        line = f"{row['workload']} ({row['unit']}): {', '.join(numbers)}"
        print(json.dumps(row) if as_json else line, flush=True)
