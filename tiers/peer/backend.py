"""Another replica as a `ReadableBackend`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tiers.backend import Loaded
from tiers.pages import PageRef, Tier
from tiers.peer.client import Incomplete, PeerClient


@dataclass
class PeerBackend:
    """The replica that has one request's pages. Its fields may change during a `get`."""

    client: PeerClient
    replica: int | None = None
    computing: bool = False
    """The replica is still computing the pages, so `get` waits for them. `close` must follow."""
    name: Tier = "peer"
    _rest: Sequence[PageRef] = ()
    _incomplete: Incomplete = field(default_factory=Incomplete)

    def seconds_per_page(self) -> float:
        return 0.0

    async def contains(self, pages: Sequence[PageRef]) -> int:
        """The router's word is taken for it, which saves a round trip."""
        self._rest = pages
        return 0 if self.replica is None else len(pages)

    async def get(self, pages: Sequence[PageRef]) -> Loaded:
        # A step may compute more than a window of pages, and the early layers of all should move.
        wanted = self._rest if self.computing and self._rest[:1] == pages[:1] else pages
        while self.replica is not None:
            wait = self.computing
            loaded = await self.client.get(self.replica, wanted, wait, self._incomplete)
            if loaded.slots or loaded.miss or not wait:
                return loaded
        return Loaded([])

    def close(self) -> None:
        """Let go of the pages that came only in part."""
        self.client.drop(self._incomplete)
