"""The types that the scheduler and the tiers share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Tier = Literal["device", "host", "disk", "remote", "peer"]
TIERS: tuple[Tier, ...] = ("device", "host", "disk")
"""The tiers that every core reports. It adds "remote" and "peer" if it has them."""

MissReason = Literal[
    "never_seen",
    "new_suffix",
    "diverged",
    "other_settings",
    "evicted",
    "no_snapshot",
    "damaged",
    "cheaper_to_recompute",
    "unavailable",
]
"""Why a page was computed rather than reused. Where several are true, the later one is given."""


class MissDiagnosis(NamedTuple):
    """What one tier knows about why a page is missing."""

    miss: MissReason | None = None
    shared_tokens: int = 0
    """How many leading tokens it shares with a cached page that follows the same prefix."""

    def merge(self, other: "MissDiagnosis") -> "MissDiagnosis":
        """The more specific of the two."""
        order = [None, *get_args(MissReason)]
        return max(self, other, key=lambda each: (order.index(each.miss), each.shared_tokens))


class RetentionHint(NamedTuple):
    """Until a given time, keep a page ahead of all pages of lower priority."""

    priority: int
    until: float

    def merge(self, other: "RetentionHint | None") -> "RetentionHint":
        """The stronger of both in each respect, so that a parent never falls behind its child."""
        if other is None:
            return self
        return RetentionHint(max(self.priority, other.priority), max(self.until, other.until))


MAX_HINTED_SHARE = 0.5
"""At most this much of a tier is kept by hints. Beyond it, the weakest hints are dropped."""


def eviction_order(score: float, hint: RetentionHint | None) -> tuple[int, float]:
    """In every tier, the page with the lowest of these is evicted first."""
    return hint.priority if hint else 0, score


class Fingerprint(NamedTuple):
    """Digests kept beside a page's key to explain a later miss. All depend on `cache_salt`."""

    text: bytes
    """A digest of the tokens up to the page's sixteenth, which no setting changes."""
    root: bytes
    """A digest of the weights, the settings and the adapter."""
    path: bytes
    """A digest of the root and the tokens before the page, then two bytes for each of its own."""


Placement = int | tuple[int, ...]
"""A page's place on the device: one device page or, if it is split, one for each leading part.

-1 is no place. A split page can be loaded in part, but is stored only whole.
"""


class PageRef(NamedTuple):
    """A page's key, its place on the device if it has one, and its eviction scores."""

    key: bytes
    device_page: Placement = -1
    host_score: float = 0.0
    disk_score: float = 0.0
    hint: RetentionHint | None = None
    fingerprint: Fingerprint | None = None
    parent: bytes = b""
    """The key of the page before it, if any, so that a store can keep the two together."""
    tenant: bytes | None = None
    """`tenant_digest` of its request's `cache_salt`, or None if that is not known."""


def chains(pages: Iterable[PageRef]) -> list[list[PageRef]]:
    """Sort interleaved pages into runs, in which each page is the parent of the next."""
    by_last_key: dict[bytes, list[PageRef]] = {}
    for page in pages:
        run = by_last_key[page.key] = by_last_key.pop(page.parent, [])
        run.append(page)
    return list(by_last_key.values())


def is_erased(owner: bytes | None, tenant: bytes | None) -> bool:
    """Whether clearing `tenant` (None for all) takes a page. It takes any that may be its own."""
    return tenant is None or owner in (tenant, None)


@dataclass(frozen=True)
class MemoryStats:
    capacity_pages: int
    cached_pages: int
    held_pages: int
    evicted_pages: int


@dataclass(kw_only=True)
class StorageStats:
    """What every `StorageBackend` counts."""

    pending_pages: int = 0
    stored_pages: int = 0
    skipped_pages: int = 0
    loaded_pages: int = 0
    damaged_pages: int = 0
    faults: int = 0
    failing: bool = False


@dataclass
class DiskStats(StorageStats):
    capacity_bytes: int
    used_bytes: int = 0
    cached_pages: int = 0
    evicted_pages: int = 0
    written_bytes_per_day: int = 0
    """By all the folder's users, in the last 24 hours."""


@dataclass
class RemoteStats(StorageStats):
    lookups: int = 0


@dataclass
class PeerStats:
    waiting_requests: int = 0
    loaded_pages: int = 0
    layered_pages: int = 0
    """Of those, how many began to come while their later layers were being computed."""
    lent_pages: int = 0
    damaged_pages: int = 0
    faults: int = 0
