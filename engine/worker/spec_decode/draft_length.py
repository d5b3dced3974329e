"""Choosing how many tokens to draft for each request, to maximize expected tokens per second."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable
from itertools import accumulate
from operator import itemgetter, mul

from engine.worker.spec_decode.proposer import DraftContext

_MIN_SPEEDUP = 1.03
"""Drafting must promise this much, since acceptance rates and costs are only estimates."""

_MIN_PROBABILITY = 0.08
_MAX_AGE = 200


class StepCosts:
    """Estimates a step's seconds from its number of rows.

    A size that has not been measured lately gets an optimistic estimate, so that it is tried.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._seen: dict[int, tuple[int, deque[float]]] = {}
        self._curve: list[tuple[int, float]] = []

    def __bool__(self) -> bool:
        return bool(self._seen)

    def observe(self, rows: int, seconds: float) -> None:
        _, latest = self._seen.pop(rows, (0, deque[float](maxlen=4)))
        latest.append(seconds)
        self._seen[rows] = self._steps, latest
        self._curve = []

    def age(self) -> None:
        """Call this at each of the model's steps."""
        self._steps += 1
        oldest = next(iter(self._seen), 0)
        if oldest and self._seen[oldest][0] < self._steps - _MAX_AGE:
            del self._seen[oldest]
            self._curve = []

    def __call__(self, rows: int) -> float:
        if not self._seen:
            return 0.0
        curve = self._curve = self._curve or self._fit()
        if rows > curve[-1][0]:
            (few, least), (many, most) = curve[1], curve[-1]
            slope = max((most - least) / max(1, many - few), most / (16 * many))
            return most + slope * (rows - many)
        index = bisect_left(curve, rows, 1, key=itemgetter(0))
        (_, least), (many, most) = curve[index - 1 : index + 1]
        return max(least, most * rows / many)

    def _fit(self) -> list[tuple[int, float]]:
        """Take minima: noise only adds time, and no step takes longer than one with more rows."""
        sizes = sorted(self._seen, reverse=True)
        seconds = accumulate((min(self._seen[rows][1]) for rows in sizes), min)
        return [*zip(sizes, seconds, strict=True), (0, 0.0)][::-1]


class DraftLengthPolicy:
    """`drafting(n)` is the seconds that the proposer takes to draft one token for n requests."""

    def __init__(self, drafting: Callable[[int], float]) -> None:
        self.costs = StepCosts()
        self.gaps = deque[float](maxlen=8)
        """The seconds that the device lately stood idle because steps did not overlap."""
        self._drafting = drafting

    def allocate(
        self, acceptance_probs: dict[DraftContext, list[float]], rows: int, room: int
    ) -> dict[DraftContext, int]:
        """Add up to `room` draft rows to a step of `rows` rows, likeliest tokens first."""
        candidates = [
            (probability, depth, seq)
            for seq, each in acceptance_probs.items()
            for depth, probability in enumerate(accumulate(each, mul))
            if probability > _MIN_PROBABILITY
        ]
        if not (candidates and self.costs):
            return {}
        candidates.sort(key=lambda offer: -offer[0])
        best, taken = _MIN_SPEEDUP * rows / self.costs(rows), 0
        tokens, overhead, widths = float(rows), min(self.gaps, default=0.0), Counter[int]()
        for count, (probability, depth, _) in enumerate(candidates[:room], 1):
            tokens += probability
            widths[depth] += 1
            overhead += self._drafting(widths[depth]) - self._drafting(widths[depth] - 1)
            rate = tokens / (self.costs(rows + count) + overhead)
            if rate > best:
                best, taken = rate, count
        return Counter(seq for _, _, seq in candidates[:taken])
