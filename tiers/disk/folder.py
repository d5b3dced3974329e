"""A cache folder: segment files, their index, and the history. Every call blocks.

Files are changed only under the index's write lock. So whoever holds the lock sees the true size,
and can tell an orphan (bytes that the index does not list) from a write in progress.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tiers.disk.files import read_records, trim, write_records
from tiers.disk.history import HISTORY_FILE, DiskHistory
from tiers.disk.index import INDEX_FILE, DiskIndex, is_index_damage
from tiers.disk.journals import remove_journals
from tiers.disk.segment import HOLE, Order, Owner, Record, Segment
from tiers.disk.version_1 import IN_VERSION_1, Version1Folder
from tiers.page_format import SEAL_SIZE

FORMAT_VERSION = 2

_INDEX_FOLDER = "kvtier-index"
_SEGMENT_FILE = re.compile(r"([0-7][0-9a-f]{15})\.kvseg")
_SWEEP_STEP = 64


def folder_in(cache_dir: Path) -> Path:
    """The part of a cache folder that this format owns. Only files with our names are touched."""
    return cache_dir / f"v{FORMAT_VERSION}"


def discard_index(cache_dir: Path) -> None:
    """Give up a damaged index. Its segments become orphans."""
    for name in (INDEX_FILE, HISTORY_FILE):
        (database := folder_in(cache_dir) / _INDEX_FOLDER / name).unlink(missing_ok=True)
        remove_journals(database)


class Place(NamedTuple):
    segment: Segment
    place: int


class CacheFolder:
    """One thread makes the changes, inside `transact`. Any may look at the index."""

    def __init__(self, cache_dir: Path) -> None:
        self.path = folder_in(cache_dir)
        self.index_file = self.path / _INDEX_FOLDER / INDEX_FILE
        self._segments = self.path / "segments"
        for folder in (cache_dir, self.path, self._segments, self.index_file.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._open_index()
        except Exception as error:
            if not is_index_damage(error):
                raise
            discard_index(cache_dir)
            self._open_index()
        self._index_inode = self.index_file.stat().st_ino
        self.version_1 = Version1Folder(cache_dir)
        with self.transact():
            pass  # which counts the pages of version 1

    @property
    def num_pages(self) -> int:
        return self.index.num_pages + self.version_1.num_pages

    def volume(self) -> int:
        return self.index.volume() + self.history.volume() + self.version_1.volume

    def was_replaced(self) -> bool:
        """Whether the index that this has open is no longer the folder's."""
        return not self.index_file.exists() or self.index_file.stat().st_ino != self._index_inode

    def close(self) -> None:
        """Close this thread's connections. The next use connects again."""
        self.index.close()
        self.history.close()

    def file_of(self, number: int) -> str:
        """Not a `Path`, which would intern each name and so grow Python's table of strings."""
        return f"{self._segments}/{number:016x}.kvseg"

    @contextlib.contextmanager
    def transact(self) -> Iterator[None]:
        """After a fault of a file, what was done is kept, since files cannot be rolled back."""
        with self.index.transact(), self.history.transact(), self.version_1.opened():
            try:
                yield
                return
            except OSError as error:
                fault = error
        raise fault

    def segments(self) -> Iterator[Segment]:
        """Call this outside `transact`. What is migrated meanwhile comes twice."""
        with self.transact():
            old = self.version_1.segments()
        yield from old
        yield from self.index.segments()

    def find(self, names: Iterable[bytes]) -> dict[bytes, Place]:
        """The places of those that are in a segment. Each segment is loaded once."""
        known: dict[bytes, Place] = {}
        found = {}
        for name in names:
            if name not in known and (segment := self.index.find(name)):
                known |= {each: Place(segment, at) for at, each in enumerate(segment.names)}
            if name in known:
                found[name] = known[name]
        return found

    def load(self, segment: Segment) -> list[Record]:
        """The pages that pass their check, as they are stored."""
        names, seals = segment.names, list[bytes | None]()
        pages = [memoryview(bytearray(segment.page_bytes)) for _ in names]
        if segment.number != IN_VERSION_1:
            seals = read_records(self.file_of(segment.number), 0, names, pages)
        else:
            for name, page in zip(names, pages, strict=True):
                (found,) = read_records(self.version_1.path(name), 0, [name], [page])
                seals.append(found and bytes(SEAL_SIZE))  # the file has none
        rows = zip(names, segment.scores, segment.hints, pages, seals, strict=True)
        return [
            Record(name, score, hint, page, seal)
            for name, score, hint, page, seal in rows
            if seal and name != HOLE
        ]

    def append(self, owner: Owner, parent: bytes, records: Sequence[Record]) -> None:
        """Write consecutive pages, after `parent` if it ends a segment that has room."""
        last = self.index.find(parent) if parent and records else None
        while records:
            segment = Segment(len(records[0].data), owner)
            kind = parent, owner, segment.page_bytes
            if last and (last.names[-1], last.owner, last.page_bytes) == kind:
                segment = last if len(last.names) < last.max_pages else segment
            room, size = segment.max_pages - len(segment.names), segment.size
            write_records(self.file_of(segment.number), len(segment.names), records[:room])
            segment.extend(records[:room])
            self.index.put(segment)
            self.index.count_write(segment.size - size)
            records, last = records[room:], None

    def remove(self, names: Sequence[bytes]) -> None:
        places = self.find(names).values()
        for segment, place in places:
            segment.remove(place)
        for segment in {segment.number: segment for segment, _ in places}.values():
            self._shrink(segment)
        self.version_1.remove(names)
        self.history.mark_evicted(names)

    def evict(self, size: int, below: Order) -> bool:
        """Take up to about `size` bytes off the lowest segment. Returns whether any page went."""
        old = self.version_1.segments(limit=1, lowest_first=True)
        segment = self.index.lowest()
        if old and old[0].order() < below and not (segment and segment.order() < old[0].order()):
            self.remove(old[0].names)
            return True
        if not segment or segment.order() >= below:
            return False
        rivals = [each.order() for each in (*old, self.index.lowest_after(segment)) if each]
        most, target, names = min([below, *rivals]), segment.size - size, list[bytes]()
        while not names or (segment.names and segment.size > target and segment.order() < most):
            names.append(segment.names[-1])
            segment.remove(-1)
        self._shrink(segment)
        self.history.mark_evicted(names)
        return True

    def remove_orphans(self) -> Iterator[bool]:
        """Cut each segment's file to what the index lists. Yields after each short step."""
        with os.scandir(self._segments) as files:
            while step := list(islice(files, _SWEEP_STEP)):
                ours = filter(None, (_SEGMENT_FILE.fullmatch(file.name) for file in step))
                for number in filter(self._has_orphans, (int(match[1], 16) for match in ours)):
                    with self.index.transact():
                        trim(self.file_of(number), self._listed_size(number))
                yield True

    def _has_orphans(self, number: int) -> bool:
        try:
            listed = self._listed_size(number)
            return not listed or os.lstat(self.file_of(number)).st_size > listed
        except FileNotFoundError:
            return False

    def _listed_size(self, number: int) -> int:
        return segment.size if (segment := self.index.segment(number)) else 0

    def _shrink(self, segment: Segment) -> None:
        trim(self.file_of(segment.number), segment.size)
        self.index.put(segment)

    def _open_index(self) -> None:
        self.index = DiskIndex(self.index_file.parent)
        with self.index.transact():
            self.history = DiskHistory(self.index_file.parent)
