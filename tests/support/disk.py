"""Pages for a `DiskStore`, and folders as version 1 wrote them."""

import contextlib
import hashlib
import shutil
import sqlite3
from pathlib import Path

from tiers.disk.folder import CacheFolder
from tiers.disk.index import JOURNAL_BYTES
from tiers.disk.segment import record_size
from tiers.page_format import trailer
from tiers.pages import PageRef
from tiers.policy.clock import STEP

FIXTURES = Path(__file__).parents[1] / "fixtures"
PAGE = 200_000
RECORD = record_size(PAGE)


def cap_for(pages):
    """Room for so many pages and the index."""
    return JOURNAL_BYTES + pages * RECORD + 150_000


CAP = cap_for(10)


def key(*name):
    return hashlib.sha256(repr(name).encode()).digest()


def keys(name, length):
    return [key(name, depth) for depth in range(length)]


def content(key):
    return key * (PAGE // 32)


def chain(name, length, score, **fields):
    """One prompt's pages, with their bytes."""
    parents = [b"", *(own := keys(name, length))]
    return {
        PageRef(k, disk_score=score - STEP * depth, parent=parents[depth], **fields): memoryview(
            content(k)
        )
        for depth, k in enumerate(own)
    }


def present(store, name, length=40):
    return store.reader.count_present(keys(name, length))


def readable(store, name, length=40):
    """How many leading pages read rightly, and why no more do."""
    buffers = [(k, memoryview(bytearray(PAGE))) for k in keys(name, length)]
    count, miss = store.reader.read(buffers)
    assert all(page == content(k) for k, page in buffers[:count])
    return count, miss


def segment_files(folder):
    return sorted(folder.glob("v2/segments/*"))


def segments_in(folder):
    """The oldest first."""
    opened = CacheFolder(folder)
    with contextlib.closing(opened.index):
        return sorted(opened.segments(), key=lambda segment: segment.created)


def file_of(folder, segment):
    return folder / f"v2/segments/{segment.number:016x}.kvseg"


def size_of(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


def write_version_1(folder, pages):
    """The fixture's index, with these pages in place of its own."""
    (folder / "v1/pages").mkdir(parents=True)
    shutil.copy(FIXTURES / "version_1/cache/v1/cache.db", folder / "v1")
    columns = "key, raw, store_time, access_count, access_time, size, mode, filename"
    with contextlib.closing(sqlite3.connect(folder / "v1/cache.db")) as index, index:
        index.execute("DELETE FROM Cache")
        for page, data in pages.items():
            name, size = f"pages/{page.key.hex()}", record_size(len(data))
            (folder / "v1" / name).write_bytes(bytes(data) + trailer(page.key, data))
            row = page.key, page.disk_score, *(page.hint or (0, 0.0)), size, name
            index.execute(f"INSERT INTO Cache ({columns}) VALUES (?, 1, ?, ?, ?, ?, 2, ?)", row)
