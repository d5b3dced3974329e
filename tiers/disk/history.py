"""Ghost entries on disk: a table of the pages that a folder has or had, to explain misses."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tiers.disk.index import LOCK_SECONDS, PRAGMAS
from tiers.disk.journals import create_if_missing
from tiers.fingerprints import diagnose_divergence
from tiers.pages import Fingerprint, MissDiagnosis

HISTORY_FILE = "history.db"

_MAX_ROWS = 1 << 19
_ROOM_PER_ROW = 4096  # of the cap. With its indexes, a row takes about a sixteenth of that.
_SETUP = f"""
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = ON;
    {"".join(f"PRAGMA {name} = {value};" for name, value in PRAGMAS.items())}
    CREATE TABLE IF NOT EXISTS history (name BLOB UNIQUE, text BLOB, path BLOB);
    CREATE INDEX IF NOT EXISTS by_text ON history (text);
    CREATE INDEX IF NOT EXISTS by_path ON history (path);
"""


class DiskHistory:
    """Changes are made under the index's write lock. The oldest rows go first."""

    def __init__(self, folder: Path) -> None:
        self._file, self._local = folder / HISTORY_FILE, threading.local()
        self.volume()  # so that a damaged file is noticed now

    @contextlib.contextmanager
    def transact(self) -> Iterator[None]:
        with self._database:
            yield

    def close(self) -> None:
        if database := vars(self._local).pop("database", None):
            database.close()

    def volume(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return self._database.execute(query).fetchall()[0][0]

    def add(self, pages: Mapping[bytes, Fingerprint]) -> None:
        self._database.executemany(
            "INSERT INTO history VALUES (?, ?, ?) ON CONFLICT (name) "
            "DO UPDATE SET text = excluded.text, path = excluded.path WHERE path IS NULL",
            [(name, each.text + each.root, each.path) for name, each in pages.items()],
        )

    def mark_evicted(self, names: Iterable[bytes]) -> None:
        """The path is erased, because it could reveal the page's tokens."""
        upsert = "INSERT INTO history (name) VALUES (?) ON CONFLICT DO UPDATE SET path = NULL"
        self._database.executemany(upsert, zip(names))

    def forget(self, names: Iterable[bytes]) -> None:
        self._database.executemany("DELETE FROM history WHERE name = ?", zip(names))

    def trim(self, room: int) -> None:
        rows = min(room // _ROOM_PER_ROW, _MAX_ROWS)
        newest = "SELECT max(rowid) FROM history"
        self._database.execute(f"DELETE FROM history WHERE rowid <= ({newest}) - ?", [rows])

    def diagnose(self, name: bytes, fingerprint: Fingerprint) -> MissDiagnosis:
        """Why a page is not here."""
        text, root, path = fingerprint
        if self._first("name", "name = ?", name):
            return MissDiagnosis("evicted")
        same_text = "text > ? AND text < ? AND text != ?"
        if self._first("text", same_text, text, text + b"\xff" * (len(root) + 1), text + root):
            return MissDiagnosis("other_settings")
        # In sorted order, the path with the longest common start is one of the two neighbours.
        sides = "path > ? ORDER BY path", "path < ? ORDER BY path DESC"
        neighbours = (other for side in sides for other in self._first("path", side, path))
        return diagnose_divergence(path, neighbours)

    def _first(self, column: str, condition: str, *values: bytes) -> list[bytes]:
        query = f"SELECT {column} FROM history WHERE {condition} LIMIT 1"
        rows = self._database.execute(query, values).fetchall()
        return [value for (value,) in rows if isinstance(value, bytes)]

    @property
    def _database(self) -> sqlite3.Connection:
        if not hasattr(self._local, "database"):
            create_if_missing(self._file)
            self._local.database = sqlite3.connect(self._file, LOCK_SECONDS)
            self._local.database.executescript(_SETUP)
        return self._local.database
