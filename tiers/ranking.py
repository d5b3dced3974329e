"""Which pages are worth keeping."""

from collections.abc import Sequence

STEP = 1e-6
"""The least by which a page outranks its child, so that the child always goes first."""


class Ranker:
    """Gives each page of one tier a rank, in seconds. The lowest rank is evicted first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def rank(self, keys: Sequence[bytes], now: float) -> list[float]:
        """Note that a prompt with these pages has arrived, and return the rank of each."""
        return [now - STEP * depth for depth in range(len(keys))]
