"""The index of a disk cache, in diskcache. docs/reference/disk-format.md lists its keys.

diskcache cannot evict by a score of ours, so its eviction is off. Our queues are string keys that
sort in the right order, and `peek` gives the first of each.
"""

import sqlite3
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diskcache
import msgspec

from tiers.disk.journals import create_if_missing
from tiers.disk.segment import HOLE, Order, Segment, record_size

INDEX_FILE = diskcache.core.DBNAME
JOURNAL_BYTES = 1 << 20
"""The part of a folder's cap that is left for SQLite's journals."""
LOCK_SECONDS = 5
PRAGMAS = {
    "mmap_size": 0,  # a mapped file that is cut short would kill the process
    "cache_size": 512,  # pages, for each thread's connection
    "wal_autocheckpoint": 48,
    "journal_size_limit": JOURNAL_BYTES // 4,
}

SETTINGS = {"eviction_policy": "none", "cull_limit": 0, "statistics": 0, "tag_index": 0}
SETTINGS |= {f"sqlite_{name}": value for name, value in PRAGMAS.items()}
_HOUR = 3600

_decode_segment = msgspec.msgpack.Decoder(Segment).decode


class _Rows(diskcache.Disk):
    """Anyone who can write to the folder can write rows, so none is unpickled or names a file."""

    def get(self, key: Any, raw: bool) -> Any:
        return key

    def store(self, value: Any, read: bool, key: Any = None) -> tuple[int, int, None, Any]:
        """A segment's row has the size of its file, which `volume` adds up."""
        if isinstance(value, Segment):
            return value.size, diskcache.core.MODE_RAW, None, msgspec.msgpack.encode(value)
        return 0, diskcache.core.MODE_RAW, None, value

    def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> Any:
        return value

    def remove(self, file_path: Any) -> None:
        pass


class _Cache(diskcache.Cache):
    @property
    def _con(self) -> sqlite3.Connection:
        """diskcache connects here, once for each thread."""
        if getattr(self._local, "con", None) is None:
            create_if_missing(Path(self.directory, INDEX_FILE))
        return super()._con


class DiskIndex:
    """Changes are made inside `transact`, which is the folder's write lock."""

    def __init__(self, folder: Path) -> None:
        self._cache = cache = _Cache(folder, LOCK_SECONDS, _Rows, **SETTINGS)
        self.transact, self.volume, self.close = cache.transact, cache.volume, cache.close

    @property
    def num_pages(self) -> int:
        return int(self._cache.get("pages", 0))

    @property
    def hinted_bytes(self) -> int:
        return int(self._cache.get("hinted bytes", 0))

    def segment(self, number: int) -> Segment | None:
        row = self._cache.get(int(number))
        return None if row is None else _decode_segment(row)

    def segments(self) -> Iterator[Segment]:
        """Other processes may change the index meanwhile."""
        numbers = [key for key in self._cache if isinstance(key, int)]
        return filter(None, map(self.segment, numbers))

    def find(self, name: bytes) -> Segment | None:
        number = self._cache.get(name)
        segment = None if number is None else self.segment(number)
        return segment if segment and name in segment.names else None

    def put(self, segment: Segment) -> None:
        """Add or replace a segment, or remove it if it is empty."""
        cache, old = self._cache, self.segment(segment.number) or Segment(0, segment.owner)
        before, after = ({*each.names, *_queue_keys(each)} - {HOLE} for each in (old, segment))
        for key in before - after:
            cache.delete(key)
        for key in after - before:
            cache.set(key, segment.number)
        if segment.names:
            cache.set(segment.number, segment)
        else:
            cache.delete(segment.number)
        for counter, change in (
            ("pages", segment.num_pages - old.num_pages),
            ("hinted bytes", _hinted_bytes(segment) - _hinted_bytes(old)),
        ):
            if change:
                cache.incr(counter, change)

    def lowest(self) -> Segment | None:
        """The segment whose last page is the next to be evicted."""
        return self._first("evict")

    def lowest_after(self, lowest: Segment) -> Segment | None:
        self._cache.delete(key := _queue_keys(lowest)[0])
        following = self.lowest()
        self._cache.set(key, lowest.number)
        return following

    def drop_stale_hints(self, max_bytes: float) -> None:
        """Those that have expired, and then the weakest, until the rest keep `max_bytes`."""
        now = time.time()
        while (segment := self._first("expire")) and _first_expiry(segment) <= now:
            segment.hints = [hint if hint and hint.until > now else None for hint in segment.hints]
            self.put(segment)
        while (excess := self.hinted_bytes - max_bytes) > 0 and (segment := self._first("hinted")):
            places = segment.hinted_places()
            weakest = [at for at in places if segment.order(at)[0] == segment.order(places[-1])[0]]
            for place in weakest[int(-excess // record_size(segment.page_bytes)) :]:
                segment.hints[place] = None
            self.put(segment)

    def writes_by_hour(self) -> dict[int, int]:
        return msgspec.msgpack.decode(self._cache.get("written", b"\x80"), type=dict[int, int])

    def count_write(self, size: int) -> None:
        writes, hour = last_day(self.writes_by_hour()), int(time.time() // _HOUR)
        writes[hour] = writes.get(hour, 0) + size
        self._cache.set("written", msgspec.msgpack.encode(writes))

    def _first(self, queue: str) -> Segment | None:
        key, number = self._cache.peek(queue)
        if key is None:
            return None
        if not (segment := self.segment(number)) or key not in _queue_keys(segment):
            raise ValueError(f"the index has a stale entry in its queue {queue!r}")
        return segment


def last_day(writes_by_hour: dict[int, int]) -> dict[int, int]:
    first = time.time() // _HOUR - 23
    return {hour: size for hour, size in writes_by_hour.items() if hour >= first}


def is_index_damage(error: BaseException) -> bool:
    """Whether an error blames the index's content, rather than a busy, full or closed disk."""
    if isinstance(error, sqlite3.DatabaseError):
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        return code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return isinstance(error, TypeError | ValueError | msgspec.DecodeError)


def _queue_keys(segment: Segment) -> list[str]:
    orders = {"evict": segment.order()} if segment.names else {}
    if places := segment.hinted_places():
        orders |= {"hinted": segment.order(places[-1]), "expire": (0, _first_expiry(segment))}
    # `peek` sees only keys that have a digit after the dash.
    return [f"{queue}-5{_sortable(order)}{segment.number:x}" for queue, order in orders.items()]


def _sortable(order: Order) -> str:
    (bits,) = struct.unpack(">q", struct.pack(">d", order[1]))
    return f"{order[0]:03d}{~bits if bits < 0 else bits + (1 << 63):016x}"


def _first_expiry(segment: Segment) -> float:
    return min(hint.until for hint in segment.hints if hint)


def _hinted_bytes(segment: Segment) -> int:
    return (len(segment.hints) - segment.hints.count(None)) * record_size(segment.page_bytes)
