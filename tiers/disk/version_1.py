"""A folder of format version 1, which has a file for each page. Its pages are read where they are,
until they have been migrated or evicted.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tiers.disk.cap import is_open_elsewhere
from tiers.disk.files import trim
from tiers.disk.index import LOCK_SECONDS, is_index_damage
from tiers.disk.segment import Owner, Record, Segment
from tiers.page_format import TRAILER_SIZE, is_trailer_of
from tiers.pages import RetentionHint
from tiers.policy.scorer import STEP

IN_VERSION_1 = 0
"""The number of a segment whose pages are still files of their own."""

# Version 1 kept its own values in three of diskcache's columns.
_SCORE, _PRIORITY, _UNTIL = "store_time", "access_count", "access_time"
_IS_OURS = "SELECT 1 FROM sqlite_master WHERE name = 'by_standing'"
_TOTALS = """
    SELECT (SELECT 0 + value FROM Settings WHERE key = 'count'),
        (SELECT value + page_count * page_size FROM Settings WHERE key = 'size')
    FROM pragma_page_count, pragma_page_size
"""


class Version1Folder:
    """Its index is open only under the new index's write lock. So if anyone else has it open at
    that time, it is a server of the old release.
    """

    def __init__(self, cache_dir: Path) -> None:
        self._pages, self._index = cache_dir / "v1" / "pages", cache_dir / "v1" / "cache.db"
        self.exists = self._pages.is_dir()
        self.num_pages = self.volume = 0
        """As of the last time that it was open."""
        self._database: sqlite3.Connection | None = None
        self._is_ours = False

    def path(self, key: bytes) -> str:
        return f"{self._pages}/{key.hex()}"

    def has(self, key: bytes) -> bool:
        return self.exists and os.access(self.path(key), os.F_OK)

    def is_open_elsewhere(self) -> bool:
        """Call this while it is not `opened`."""
        return self._is_ours and self._index.exists() and is_open_elsewhere(self._index)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """An index that is missing, damaged or another program's counts as empty."""
        try:
            self._is_ours = self.exists and self._index.is_file() and self._has_our_schema()
            if self._is_ours:
                self._database = sqlite3.connect(self._index, LOCK_SECONDS)
                self._sql("PRAGMA synchronous = OFF")
            self._count()
            yield
        finally:
            if self._database:
                self._database.commit()
                self._database.close()
            self._database = None

    def segments(self, limit: int = -1, lowest_first: bool = False) -> list[Segment]:
        """The pages in eviction order, highest first. A child scores one step below its parent."""
        direction = "" if lowest_first else "DESC"
        order = f"ORDER BY {_PRIORITY} {direction}, {_SCORE} {direction} LIMIT ?"
        columns = ", ".join(f"coalesce(0 + {name}, 0)" for name in (_SCORE, _PRIORITY, _UNTIL))
        rows = self._sql(f"SELECT key, {columns} FROM Cache {order}", limit)
        segments: list[Segment] = []
        for key, score, priority, until in rows:
            if not isinstance(key, bytes) or len(key) != 32:
                self._sql("DELETE FROM Cache WHERE key IS ?", key)
                continue
            size, last = self._page_bytes(key), segments[-1] if segments else None
            follows = last and (last.page_bytes, last.scores[-1]) == (size, score + STEP)
            if not (last and follows and len(last.names) < last.max_pages):
                segments.append(Segment(size, Owner(), IN_VERSION_1, score, score))
            hint = RetentionHint(int(priority), until) if priority > 0 else None
            segments[-1].extend([Record(key, score, hint)])
        return segments

    def raise_score(self, record: Record) -> None:
        raised = ", ".join(f"{name} = max({name}, ?)" for name in (_SCORE, _PRIORITY, _UNTIL))
        values = record.score, *(record.hint or (0, 0.0)), record.name
        self._sql(f"UPDATE Cache SET {raised} WHERE key = ?", *values)

    def drop_expired_hints(self, now: float) -> None:
        self._sql(f"UPDATE Cache SET {_PRIORITY} = 0 WHERE {_PRIORITY} > 0 AND {_UNTIL} <= ?", now)

    def remove(self, keys: Iterable[bytes]) -> None:
        for key in keys if self.exists else ():
            trim(self.path(key), 0)
            self._sql("DELETE FROM Cache WHERE key = ?", key)
        self._count()

    def remove_rest(self) -> None:
        """Once the index is empty, remove it, and those of our files that it did not list."""
        if not self.exists:
            return
        had_pages = False
        for path in self._pages.glob("[0-9a-f]" * 64):
            if (self._is_ours and not path.lstat().st_size) or _ends_as_a_page(path):
                path.unlink()
                had_pages = True
        for suffix in ("", "-wal", "-shm") if self._is_ours else ():
            Path(f"{self._index}{suffix}").unlink(missing_ok=True)
        if self._is_ours or had_pages:
            with contextlib.suppress(OSError):  # someone else's files are left in it
                self._pages.rmdir()
                self._pages.parent.rmdir()
        self.exists, self.num_pages, self.volume = False, 0, 0

    def _has_our_schema(self) -> bool:
        # Read-only, SQLite would still leave a journal's files beside a database that has none.
        mode = "mode=ro" if Path(f"{self._index}-wal").exists() else "immutable=1"
        address = f"{self._index.absolute().as_uri()}?{mode}"
        with contextlib.closing(sqlite3.connect(address, LOCK_SECONDS, uri=True)) as database:
            return bool(_rows(database, _IS_OURS))

    def _count(self) -> None:
        totals = self._sql(_TOTALS) or [(0, 0)]
        self.num_pages, self.volume = (int(total or 0) for total in totals[0])

    def _page_bytes(self, key: bytes) -> int:
        try:
            return min(max(Path(self.path(key)).stat().st_size - TRAILER_SIZE, 0), 1 << 30)
        except FileNotFoundError:
            return 0

    def _sql(self, statement: str, *values: object) -> list[Any]:
        return _rows(self._database, statement, *values) if self._database else []


def _rows(database: sqlite3.Connection, statement: str, *values: object) -> list[Any]:
    """Damage must not escape from here, or the new index would be blamed for it."""
    try:
        return database.execute(statement, values).fetchall()
    except sqlite3.DatabaseError as error:
        if not is_index_damage(error):
            raise
        return []


def _ends_as_a_page(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TRAILER_SIZE))
        return is_trailer_of(bytes.fromhex(path.name), file.read())
