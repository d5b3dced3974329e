"""Remembers the last use of each recent page, cached or not, in memory that never grows."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiers.policy.classes import KIND_OF_CLASS, Kind
from tiers.policy.hazards import HORIZON, TICKS_PER_TURNOVER
from tiers.policy.lifetimes import Run

MAX_TURN = 255

_BUCKET_SLOTS = 16
# The pages that pass within the horizon, and a quarter more, since buckets fill unevenly.
_SLOTS_PER_PAGE = HORIZON // TICKS_PER_TURNOVER * 5 // 4
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_KINDS = list(map(Kind, KIND_OF_CLASS))


class LastUse(NamedTuple):
    """The last use of a run of pages."""

    prompt: int
    prompt_samples: int
    tick: int
    page_class: int
    turn: int
    """How often its conversation has come back, not counting the results of tool calls."""

    @property
    def kind(self) -> Kind:
        return _KINDS[self.page_class]

    def run(self, pages: int) -> Run:
        return Run(self.page_class, pages, self.prompt_samples**-0.5)


_ROW = np.dtype(list(zip(LastUse._fields, ("i8", "u2", "i8", "u1", "u1"), strict=True)))
_EMPTY = np.array(LastUse(0, 0, -HORIZON, 0, 0), _ROW)


class History:
    """A hash table for a tier of `capacity` pages. A full bucket forgets its oldest page.

    A page is known by the first 8 bytes of its key.
    """

    def __init__(self, capacity: int) -> None:
        shape = -(-capacity * _SLOTS_PER_PAGE // _BUCKET_SLOTS), _BUCKET_SLOTS
        self._tags = np.full(shape, 0, np.uint64)
        self._uses = np.full(shape, _EMPTY)

    def get(self, keys: Sequence[bytes], tick: int) -> list[LastUse | None]:
        """None for each page that has not been used within the horizon."""
        if not keys:
            return []
        _, buckets, slots, found = self._find(keys)
        rows = self._uses[buckets, slots]
        rows[~found] = _EMPTY
        uses: list[LastUse | None] = []
        for row, run in groupby(rows.tolist()):
            use = LastUse(*row)
            uses += [use if tick - use.tick < HORIZON else None] * len(list(run))
        return uses

    def put(self, keys: Sequence[bytes], runs: Sequence[tuple[LastUse, int]]) -> None:
        """`runs` has each use, and how many of the pages it is for."""
        if not keys:
            return
        uses, counts = zip(*runs, strict=True)
        rows = np.array(list(uses), _ROW).repeat(counts)
        tags, buckets, slots, placed = self._find(keys)
        self._uses[buckets[placed], slots[placed]] = rows[placed]
        # Where new pages choose the same slot, one of them gets it, and the others choose again.
        while len(new := np.flatnonzero(~placed)):
            places = buckets[new], self._uses["tick"][buckets[new]].argmin(axis=1)
            self._tags[places], self._uses[places] = tags[new], rows[new]
            placed[new] = self._tags[places] == tags[new]

    def _find(
        self, keys: Sequence[bytes]
    ) -> tuple[NDArray[np.uint64], NDArray[np.intp], NDArray[np.intp], NDArray[np.bool_]]:
        """Each page's tag, bucket and slot, and whether it is in that slot."""
        tags = np.array(keys, "S8").view(np.uint64)
        buckets = ((tags * _MIXER >> 32) * len(self._tags) >> 32).astype(np.intp)
        slots = (self._tags[buckets] == tags[:, None]).argmax(axis=1)
        return tags, buckets, slots, self._tags[buckets, slots] == tags
