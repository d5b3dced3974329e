"""The chart of time to first token, by the prompt's length and where its pages were."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, NullLocator

from benchmarks.comparison import Row

SOURCES = {"cold": "#6b7280", "disk": "#c2410c", "host": "#1d4ed8", "device": "#0f766e"}


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """Each row has `tokens`, and the milliseconds from each source."""
    lengths = [row["tokens"] for row in rows]
    figure = Figure(figsize=(7.2, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", title=title)
    for source, colour in SOURCES.items():
        times = [row[source] for row in rows]
        label = f"{source}: {times[-1]:,.0f} ms at {lengths[-1]:,}"
        axes.plot(lengths, times, "o-", color=colour, label=label)
    axes.set(xlabel="prompt tokens", ylabel="ms to first token")
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvtier"}):
        figure.savefig(path)
