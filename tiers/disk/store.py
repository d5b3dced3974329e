"""Keeps the best pages in a folder, within a cap that all its users share. Every call blocks."""

import errno
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from tiers.cipher import NO_CIPHER, PageCipher
from tiers.disk.cap import LEAST_DEFAULT, Cap, is_open_elsewhere, read_cap, write_cap
from tiers.disk.folder import CacheFolder
from tiers.disk.index import JOURNAL_BYTES
from tiers.disk.reader import DiskReader
from tiers.disk.segment import MAX_BYTES, Owner, Record, Segment, record_size
from tiers.pages import MAX_HINTED_SHARE, PageRef, chains
from tiers.policy.scorer import STEP
from tiers.sizes import format_size, usable_space

log = logging.getLogger("kvtier")

_ANY_PAGE = 1000, math.inf  # above every page in the eviction order
_MIGRATION_STEP = 64  # pages that are moved before other processes get the lock


class DiskStore:
    def __init__(
        self,
        cache_dir: Path,
        default_cap: int = 0,
        cipher: PageCipher = NO_CIPHER,
        model: str = Owner().model,
    ) -> None:
        """Unless somebody chose its cap, the folder gets at least `default_cap` and its size."""
        self.folder = folder = CacheFolder(cache_dir)
        self.reader = DiskReader(folder, cipher)
        self._cipher, self._model = cipher, model
        self._last_migrated = Record(b"", 0.0, None)
        self.capacity = 0
        """The folder's cap, when that was last read."""
        with folder.transact():
            cap = read_cap(folder.path) or Cap(0, automatic=True)
            if cap.automatic and cap.size < default_cap:
                least = folder.volume() + JOURNAL_BYTES
                write_cap(folder.path, Cap(max(default_cap, least), automatic=True))
            self._reread_cap()

    def resize(self, capacity: int) -> None:
        """Give the folder another cap, but no lower one while another process has it open."""
        folder, cap = self.folder, read_cap(self.folder.path)
        # If the folder does not say what cap another process has, the default is the best guess.
        current = self.capacity if cap else max(self.capacity, LEAST_DEFAULT)
        name, sizes = str(folder.path.parent), (format_size(current), format_size(capacity))
        if capacity < current and self._is_open_elsewhere():
            stays = "The cap of the disk cache in %r stays %s, not %s"
            log.warning(f"{stays}: another process is using it", name, *sizes)
            self._set_cap(Cap(current, not cap or cap.automatic))
            return
        if cap and capacity != current:
            log.info("The cap of the disk cache in %r goes from %s to %s", name, *sizes)
        self._set_cap(Cap(capacity))
        num_pages, num_bytes = folder.num_pages, folder.volume()
        if num_bytes > capacity and (removed := self.shrink_to(capacity - JOURNAL_BYTES)):
            log.warning(
                "Removed the %s lowest-ranked of the %s pages in %r, which frees %s",
                *(f"{removed:,}", f"{num_pages:,}", name, format_size(num_bytes - folder.volume())),
            )

    def save(self, pages: Mapping[PageRef, memoryview | None]) -> tuple[int, int, int]:
        """Raise the scores of the pages that are here, and write the others whose bytes are given.

        Returns how many pages were written, skipped and evicted.
        """
        folder, name = self.folder, self._cipher.name
        records = {page: Record(name(page.key), page.disk_score, page.hint) for page in pages}
        with folder.transact():
            self._reread_cap()
            self._drop_stale_hints()
            before = folder.num_pages
            if not self._cipher.encrypts:  # fingerprints reveal tokens
                folder.history.add({p.key: p.fingerprint for p in pages if p.fingerprint})
            folder.history.trim(self.capacity - JOURNAL_BYTES)
            # Scores go first, so that a page's parents are not evicted to make room for it.
            present = self._raise_scores(list(records.values()), are_hits=True)
            absent = [page for page in pages if records[page].name not in present]
            for page in absent:
                if (data := pages[page]) is not None:
                    stored, seal = self._cipher.seal(records[page].name, data)
                    records[page] = records[page]._replace(data=stored, seal=seal)
            folder.history.mark_evicted(records[p].name for p in absent if pages[p] is None)
            written = 0
            for run in chains(page for page in absent if pages[page] is not None):
                parent = run[0].parent and name(run[0].parent)
                written += self._write(self._owner(run[0]), parent, [records[p] for p in run])
            if any(page.hint for page in pages):
                self._drop_stale_hints()
            return written, len(absent) - written, before + written - folder.num_pages

    def add(self, owner: Owner, records: Sequence[Record]) -> int:
        """Save consecutive pages from another folder. Returns how many are now here."""
        with self.folder.transact():
            self._reread_cap()
            present = self._raise_scores(records, are_hits=False)
            absent = [record for record in records if record.name not in present]
            written = self._write(owner, b"", absent) if absent else 0
            self._drop_stale_hints()
            return len(present) + written

    def drop(self, keys: Iterable[bytes]) -> None:
        with self.folder.transact():
            self.folder.remove([self._cipher.name(key) for key in keys])

    def remove_if(self, is_unwanted: Callable[[Segment], bool]) -> int:
        """Remove whole segments, and all memory of their pages. Returns how many pages."""
        folder, removed = self.folder, 0
        for listed in filter(is_unwanted, folder.segments()):
            with folder.transact():
                before, segment = folder.num_pages, folder.index.segment(listed.number) or listed
                folder.remove(names := list(filter(None, segment.names)))
                folder.history.forget(names)
                removed += before - folder.num_pages
        return removed

    def clear(self, tenant: bytes | None = None) -> int:
        """Remove every page, or a tenant's and those whose tenant is unknown. Returns how many."""
        own = () if tenant is None else (None, tenant, self._cipher.name(tenant))
        removed = self.remove_if(lambda segment: not own or segment.owner.tenant in own)
        with self.folder.transact():
            self.folder.version_1.remove_rest()
            if tenant is None:
                self.folder.history.trim(0)
        list(self.folder.remove_orphans())
        return removed

    def shrink_to(self, size: int) -> int:
        """Evict until the folder is no larger. Returns how many pages went."""
        folder, before, more = self.folder, self.folder.num_pages, True
        while more:
            with folder.transact():
                folder.history.trim(size)
                more = (excess := folder.volume() - size) > 0 and folder.evict(excess, _ANY_PAGE)
        return before - folder.num_pages

    def migrate(self) -> bool:
        """Move a few pages of version 1 into a segment. Returns whether more can be moved now.

        A page's old file goes only once its segment is in the index. Nothing is evicted for it.
        """
        folder, old = self.folder, self.folder.version_1
        if not old.exists or self._cipher.encrypts:
            return False
        with folder.index.transact():
            if old.is_open_elsewhere():
                return False
        with folder.transact():
            self._reread_cap()
            if not (segments := old.segments(_MIGRATION_STEP)):
                old.remove_rest()
                log.info("The disk cache in %r is now in format 2", str(folder.path.parent))
                return False
            room = min(self._size_limit() - folder.volume(), MAX_BYTES)
            moved = self._copy(segments, room)
        with folder.transact():
            old.remove(moved)
        return bool(moved)

    def _copy(self, segments: list[Segment], room: int) -> list[bytes]:
        """Copy leading pages of version 1, as many as fit. Returns those that are dealt with."""
        # After a kill, pages that were copied take up the room until their old files have gone.
        if moved := list(self.folder.find(name for each in segments for name in each.names)):
            return moved
        for segment in segments:
            while segment.names and segment.size > room:
                segment.remove(-1)
            if not segment.names:
                break
            if records := self.folder.load(segment):
                last = self._last_migrated
                parent = last.name if last.score == records[0].score + STEP else b""
                self.folder.append(segment.owner, parent, records)
                self._last_migrated = Record(*records[-1][:3])
            moved += segment.names
            room -= segment.size
        return moved

    def _raise_scores(self, records: Sequence[Record], are_hits: bool) -> set[bytes]:
        """Returns the names of those that are here."""
        folder = self.folder
        places = folder.find(record.name for record in records)
        present = set(places)
        for record in records:
            if record.name in places:
                segment, place = places[record.name]
                segment.raise_score(place, record)
                segment.used, segment.hits = time.time(), segment.hits + are_hits
            elif folder.version_1.has(record.name):
                folder.version_1.raise_score(record)
                present.add(record.name)
        for segment in {segment.number: segment for segment, _ in places.values()}.values():
            folder.index.put(segment)
        return present

    def _write(self, owner: Owner, parent: bytes, run: list[Record]) -> int:
        """Write as many leading pages as outscore the pages whose room they take."""
        folder, size, limit = self.folder, record_size(len(run[0].data)), self._size_limit()
        # A full folder could never be migrated, so room is kept for its next page.
        migrating = [] if self._cipher.encrypts else folder.version_1.segments(limit=1)
        count, spare = len(run), sum(segment.size for segment in migrating)
        while count and (excess := folder.volume() + count * size + spare - limit) > 0:
            if not folder.evict(excess, below=run[count - 1].order):
                count -= 1
        if not (count or folder.num_pages) and limit < self.capacity - JOURNAL_BYTES:
            raise OSError(errno.ENOSPC, "too little free space")
        folder.append(owner, parent, run[:count])
        folder.history.mark_evicted(record.name for record in run[count:])
        return count

    def _size_limit(self) -> int:
        """On a nearly full disk the cache stops growing: a page may only take another's place."""
        growth = max(0, usable_space(self.folder.path))
        return min(self.capacity - JOURNAL_BYTES, self.folder.volume() + growth)

    def _owner(self, page: PageRef) -> Owner:
        tenant = None if page.tenant is None else self._cipher.name(page.tenant)
        return Owner(self._model, tenant, self._cipher.encrypts)

    def _drop_stale_hints(self) -> None:
        self.folder.index.drop_stale_hints((self.capacity - JOURNAL_BYTES) * MAX_HINTED_SHARE)
        self.folder.version_1.drop_expired_hints(time.time())

    def _is_open_elsewhere(self) -> bool:
        self.folder.index.close()  # or our own connection would count. The next use connects again.
        old = self.folder.version_1
        return is_open_elsewhere(self.folder.index_file) or old.is_open_elsewhere()

    def _set_cap(self, cap: Cap) -> None:
        with self.folder.index.transact():
            write_cap(self.folder.path, cap)
        self.capacity = cap.size

    def _reread_cap(self) -> None:
        """Only `resize` shrinks a folder. One that was filled beyond its cap keeps its size."""
        cap, volume = read_cap(self.folder.path), self.folder.volume()
        capacity = cap.size if cap else self.capacity
        self.capacity = capacity if volume <= capacity else volume + JOURNAL_BYTES
