"""The seam for layers whose cache is not a page for every token: windows, and recurrent state."""

from collections.abc import Sequence as Seq

import numpy as np

from engine.protocol.chunk import Chunk
from engine.scheduler.sequence import Sequence
from tiers.pages import MissReason, PageRef, Placement


class CacheGroup:
    """`PrefixCache` keeps the pages of full attention. A group keeps what else a hit needs.

    A hit ends at the last position that both can serve. Both draw on one pool. Positions here
    count pages, unless they are named as tokens. This base is for models that need nothing else.
    """

    name = ""
    """What `/stats` calls it."""
    miss_reason: MissReason = "evicted"
    """Given when it cuts a hit short."""

    def footprint(self, num_pages: np.ndarray) -> np.ndarray:
        """The pages that it must hold for sequences that have so many of full attention."""
        return 0 * num_pages

    def num_held(self, sequence: Sequence) -> int:
        """How much of its footprint a sequence holds now."""
        return 0

    def num_in_use(self, sequence: Sequence) -> int:
        """The device memory that a running sequence uses for it, in pages, pooled or not."""
        return self.num_held(sequence)

    # Finding a hit

    def admit(self, sequence: Sequence, num_pages: int) -> int:
        """Hold what the longest hit within `num_pages` needs of the device, and return its end."""
        return num_pages

    def probes(self, sequence: Sequence, pages: range) -> list[bytes]:
        """A key for each page, which a tier has if a hit can end with that page."""
        return []

    def start_fetch(self, sequence: Sequence, end: int) -> list[PageRef] | None:
        """Allocate what a hit up to `end` lacks, and list it. None if there is no room."""
        return []

    def end_fetch(self, sequence: Sequence, end: int, succeeded: bool) -> None:
        """Go on from the longer hit, or else keep to the one that `admit` found."""

    # Running

    def fit_chunk(self, sequence: Sequence, num_tokens: int) -> int:
        """Make room for a chunk, and return how many of its tokens may be scheduled now."""
        return num_tokens

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        """Add the group's pages to a chunk that has just been scheduled."""

    def pages_per_growth(self) -> int:
        """How many pages `grow` takes."""
        return 0

    def grow(self, sequence: Sequence) -> Seq[int]:
        """Allocate its part of a decode's next page: one page for each of its page tables."""
        return ()

    def placement(self, sequence: Sequence, index: int) -> Placement:
        """Where the whole of a sequence's page lies on the device, or -1 if not all of it does."""
        return sequence.pages[index]

    def placements_for_peer(self, keys: list[bytes], pages: list[int]) -> Seq[Placement]:
        """The same for cached pages of full attention, as far as they are whole."""
        return pages

    def on_written(self, sequence: Sequence, pages: range) -> None:
        """These pages have been written, and offered to the lower tiers."""

    def free(self, sequence: Sequence) -> None:
        """The sequence has finished or is being preempted. No step or fetch is using its pages."""
