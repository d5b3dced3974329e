"""Another model's pages in a version 1 cache folder, which the server must migrate and not lose.

Version 1 had no hybrid models, so they cannot be the served model's own. They are read back by the
server's own reader, as a second server on the folder would.
"""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from tests.support.disk import keys, write_version_1
from tiers.disk import maintenance
from tiers.disk.store import DiskStore
from tiers.pages import PageRef, RetentionHint
from tiers.policy.clock import STEP

_MARK = b"version 1 page: "
_PAGE_BYTES = 8192


class OldFolder:
    """Its migration waits for `stop_old_server`, since the index is open here until then."""

    def __init__(self, cache: Path, cap: int, num_prompts: int = 32) -> None:
        self._cache, now = cache, time.time()
        kept = RetentionHint(priority=50, until=now + 86_400)  # or the traffic would evict them
        pages = {
            PageRef(key, disk_score=now - number - STEP * depth, hint=kept): _content(key)
            for number in range(num_prompts)
            for depth, key in enumerate(keys(number, 32))
        }
        write_version_1(cache, pages)
        self._keys, self.num_pages = [page.key for page in pages], len(pages)
        # A server cannot lower the cap of a folder that another has open.
        with self._opened() as store:
            store.resize(cap)
        self._old_server = sqlite3.connect(cache / "v1/cache.db")
        self._old_server.execute("SELECT count(*) FROM Cache").fetchall()

    def stop_old_server(self) -> None:
        self._old_server.close()

    def count_unmigrated(self) -> int:
        try:
            return len(list((self._cache / "v1/pages").iterdir()))
        except FileNotFoundError:
            return 0

    def count_lost(self) -> int:
        """The pages that no longer read as they were written, in either format."""
        lost, page = 0, memoryview(bytearray(_PAGE_BYTES))
        with self._opened() as store:
            for key in self._keys:
                lost += store.reader.read([(key, page)]) != (1, None) or page != _content(key)
        return lost

    @contextlib.contextmanager
    def _opened(self) -> Iterator[DiskStore]:
        with maintenance.opened(self._cache) as store, contextlib.closing(store.folder):
            yield store


def may_hold_old_pages(segment: Path) -> bool:
    with segment.open("rb") as file:
        return _MARK.startswith(file.read(len(_MARK)))


def _content(key: bytes) -> bytes:
    return (_MARK + key * (_PAGE_BYTES // len(key)))[:_PAGE_BYTES]
