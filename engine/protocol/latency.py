"""How long callers wait for their tokens."""

from bisect import bisect_left
from typing import Self

import msgspec

_FIRST_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 120.0)
_INTER_TOKEN = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


class Histogram(msgspec.Struct):
    """A histogram of durations. It needs no lock, because one actor observes every token."""

    bounds: tuple[float, ...]
    counts: list[int]
    """The count in each bucket, not cumulative. The last bucket is above all the bounds."""
    seconds: float = 0.0

    @classmethod
    def over(cls, bounds: tuple[float, ...]) -> Self:
        return cls(bounds, [0] * (len(bounds) + 1))

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.seconds += seconds


class Latencies(msgspec.Struct):
    first_token: Histogram = msgspec.field(default_factory=lambda: Histogram.over(_FIRST_TOKEN))
    inter_token: Histogram = msgspec.field(default_factory=lambda: Histogram.over(_INTER_TOKEN))

    def observe(self, seconds: float, num_tokens: int, is_first: bool) -> None:
        """Tokens that came together, after a wait of `seconds`."""
        (self.first_token if is_first else self.inter_token).observe(seconds)
        if num_tokens > 1:
            self.inter_token.counts[0] += num_tokens - 1
