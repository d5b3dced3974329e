"""The disk's cap, order and floor, and what happens when it is slow."""

import asyncio
import os
import random
import shutil
import sqlite3
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.support.disk import (
    CAP,
    PAGE,
    RECORD,
    cap_for,
    chain,
    content,
    key,
    keys,
    present,
    readable,
    segment_files,
    size_of,
)
from tests.support.server import drop_from_os_cache
from tiers.cipher import AesGcmCipher
from tiers.disk import maintenance
from tiers.disk.backend import DiskBackend
from tiers.disk.store import DiskStore
from tiers.disk.writer import DiskSettings
from tiers.host.arena import Arena
from tiers.host.tier import HostTier
from tiers.page_format import trailer
from tiers.pages import Fingerprint, PageRef, RetentionHint


def test_pages_and_their_order_survive_a_restart(tmp_path):
    store = DiskStore(tmp_path, CAP)
    for name, score in (("a", 1), ("b", 2), ("a", 3)):
        store.save(chain(name, 5, score))
    store = DiskStore(tmp_path, CAP)
    assert store.save(chain("c", 3, 4)) == (3, 0, 3)
    assert [readable(store, name) for name in "abc"] == [(n, "evicted") for n in (5, 2, 3)]


def test_prompts_that_grow_side_by_side_each_fill_their_own_segments(tmp_path, monkeypatch):
    monkeypatch.setattr("tiers.disk.segment.MAX_PAGES", 8)
    store = DiskStore(tmp_path, cap_for(30))
    for pages in zip(chain("a", 11, 1).items(), chain("b", 11, 2).items(), strict=True):
        store.save(dict(pages))
    assert sorted(path.stat().st_size / RECORD for path in segment_files(tmp_path)) == [3, 3, 8, 8]
    for start, stop in ((0, 11), (5, 6), (7, 10)):  # a hit begins and ends at any page
        buffers = [(k, memoryview(bytearray(PAGE))) for k in keys("a", stop)[start:]]
        assert store.reader.read(buffers) == (stop - start, None)
        assert all(page == content(k) for k, page in buffers)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2, 3))])
def test_the_pages_that_stay_are_those_that_score_highest(tmp_path, seed):
    """Prompts branch off each other at random. A dict is the model of the folder."""
    store, dice, scores = DiskStore(tmp_path, CAP), random.Random(seed), {}
    for turn in range(150):
        path, score = (
            dice.choices(range(2), [4, 1], k=dice.randint(1, 12)),
            dice.random() + turn / 9,
        )
        own = [key(path[:depth]) for depth in range(len(path) + 1)]
        pages = [
            PageRef(k, disk_score=score - 3 - depth / 1000, parent=own[depth])
            for depth, k in enumerate(own[1:])
        ]
        store.save({page: memoryview(content(page.key)) for page in pages})
        scores |= {p.key: max(p.disk_score, scores.get(p.key, -9)) for p in pages}
        scores = dict(sorted(scores.items(), key=lambda item: item[1])[-10:])
        assert store.reader.count_present(list(scores)) == store.folder.num_pages == len(scores)
        assert size_of(tmp_path) <= CAP
    assert maintenance.verify(tmp_path) == {"sound_pages": 10, "damaged_pages": 0}


def test_hints_keep_half_of_the_folder_until_they_expire(tmp_path, monkeypatch):
    store, now = DiskStore(tmp_path, CAP), time.time()
    store.save(chain("weak", 4, 1, hint=RetentionHint(1, now + 99)))
    store.save(chain("strong", 3, 0, hint=RetentionHint(2, now + 9)))
    store.save(chain("a", 10, 2))
    assert [present(store, name) for name in ("weak", "strong", "a")] == [2, 3, 5]
    monkeypatch.setattr(time, "time", lambda: now + 10)
    store.save(chain("a", 10, 3))
    assert [present(store, name) for name in ("weak", "strong", "a")] == [2, 0, 8]


@pytest.mark.parametrize("size", [16384, 3000], ids=["aligned", "odd"])
def test_pages_read_the_same_when_the_os_has_not_cached_them(tmp_path, size):
    store, arena = DiskStore(tmp_path, CAP), Arena(4, size)
    pages = {page: memoryview(os.urandom(size)) for page in chain("a", 3, 1)}
    store.save(pages)
    drop_from_os_cache(tmp_path)
    buffers = [(page.key, arena.view(slot)) for page, slot in zip(pages, (3, 0, 2), strict=True)]
    assert store.reader.read(buffers) == (3, None)
    assert [view for _, view in buffers] == list(pages.values())


def test_a_dropped_page_leaves_a_hole_and_can_be_written_again(tmp_path):
    store = DiskStore(tmp_path, CAP)
    store.save(chain("a", 5, 1))
    with segment_files(tmp_path)[0].open("r+b") as file:
        file.seek(2 * RECORD)
        file.write(b"?")
    assert readable(store, "a") == (2, "damaged")
    store.drop([key("a", 2)])
    assert (readable(store, "a"), store.folder.num_pages) == ((2, "evicted"), 4)
    assert store.save(chain("a", 5, 2)) == (1, 0, 0)
    assert readable(store, "a", 5) == (5, None)


@pytest.mark.parametrize("action", ["read", "verify"])
def test_an_eviction_in_progress_is_not_taken_for_damage(tmp_path, action):
    store = DiskStore(tmp_path, CAP)
    store.save(chain("a", 3, 1))
    other, listed = DiskStore(tmp_path), list(store.folder.segments())
    other.folder.segments = lambda: listed
    with (
        ThreadPoolExecutor() as pool,
        mock.patch.object(maintenance, "DiskStore", lambda *_: other),
    ):
        with store.folder.transact():
            store.folder.remove([key("a", 2)])
            work = (readable, other, "a") if action == "read" else (maintenance.verify, tmp_path)
            result = pool.submit(*work)
            time.sleep(0.1)
        assert result.result() in ((2, "evicted"), {"sound_pages": 2, "damaged_pages": 0})


def test_with_a_key_the_folder_reveals_nothing_and_takes_no_forgery(tmp_path):
    store = DiskStore(tmp_path, CAP, AesGcmCipher(bytes(32)))
    tenant, fingerprint = key("tenant"), Fingerprint(key("text"), key("root"), key("path"))
    store.save(chain("a", 3, 1, tenant=tenant, fingerprint=fingerprint))
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(secret in stored for secret in (*keys("a", 3), tenant, *fingerprint))
    assert readable(store, "a", 3) == (3, None)
    for stranger in (DiskStore(tmp_path), DiskStore(tmp_path, 0, AesGcmCipher(b"x" * 32))):
        assert present(stranger, "a") == 0
    forged, (segment,) = memoryview(bytes(PAGE)), store.folder.segments()
    with segment_files(tmp_path)[0].open("r+b") as file:
        file.seek(RECORD)
        file.write(bytes(forged) + trailer(segment.names[1], forged))
    assert readable(store, "a") == (1, "damaged")


def test_at_the_floor_of_free_space_the_cache_stops_growing(tmp_path, monkeypatch):
    store = DiskStore(tmp_path / "used", CAP)
    store.save(chain("a", 4, 1))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (1 << 40, 0, 1 << 30))
    store.save(chain("b", 3, 2))
    assert (present(store, "a"), present(store, "b")) == (1, 3)
    with pytest.raises(OSError, match="too little free space"):
        DiskStore(tmp_path / "empty", CAP).save(chain("a", 1, 1))


def test_only_its_owner_can_read_the_folder(tmp_path):
    DiskStore(tmp_path / "new", CAP)
    assert {stat.S_IMODE((tmp_path / f).stat().st_mode) for f in ("new", "new/v2")} == {0o700}


async def test_a_folder_that_cannot_be_made_is_tried_again(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file is in the way")
    disk = DiskBackend(DiskSettings(tmp_path / "cache", CAP), HostTier(4, PAGE))
    await disk.open()
    assert (disk.store, len(caplog.records)) == (None, 1)
    (tmp_path / "cache").unlink()
    while not disk.backoff.may_try:
        await asyncio.sleep(0.05)
    disk.put([PageRef(key(0), 0, 1, 1)])
    await disk.flush()
    assert disk.store is not None


async def test_a_stuck_disk_takes_half_of_the_host_at_most_and_skips_the_rest(
    tmp_path, monkeypatch
):
    moving, save = threading.Event(), DiskStore.save
    monkeypatch.setattr(DiskStore, "save", lambda *args: moving.wait() and save(*args))
    host = HostTier(8, PAGE)
    disk = DiskBackend(DiskSettings(tmp_path, 100 * CAP), host)
    await disk.open()
    for index in range(40):
        (slot,) = host.pool.allocate(1)
        host.pool.publish(slot, key(index), index)
        disk.put([PageRef(key(index), 0, index, index)])
        host.pool.release([slot])
        await asyncio.sleep(0.001)
        assert host.pool.available >= 4
    moving.set()
    await disk.flush()
    assert (disk.stats().stored_pages, disk.stats().skipped_pages, host.pool.available) == (
        8,
        32,
        8,
    )


async def test_the_connections_to_a_deleted_index_are_closed(tmp_path, monkeypatch):
    made, connect = [], sqlite3.connect
    monkeypatch.setattr(
        sqlite3,
        "connect",
        lambda *args, **kwargs: made.append(connect(*args, **kwargs)) or made[-1],
    )
    disk = DiskBackend(DiskSettings(tmp_path, CAP), HostTier(4, PAGE))
    await disk.open()
    old = list(made)
    disk.store.folder.index_file.unlink()
    disk.put([PageRef(key(0), 0, 1, 1)])
    await disk.flush()
    assert old and not disk.store.folder.was_replaced()
    for connection in old:
        with pytest.raises(sqlite3.ProgrammingError, match="closed"):
            assert connection.total_changes


async def test_a_write_that_hangs_is_reported_once(tmp_path, monkeypatch, caplog):
    moving, save = threading.Event(), DiskStore.save
    monkeypatch.setattr(DiskStore, "save", lambda *args: moving.wait() and save(*args))
    monkeypatch.setattr("tiers.disk.writer.STUCK_SECONDS", 0.01)
    disk = DiskBackend(DiskSettings(tmp_path, CAP), HostTier(4, PAGE))
    await disk.open()
    disk.put([PageRef(key(0), 0, 1, 1)])
    while not disk.backoff.failing:
        await asyncio.sleep(0.01)
    moving.set()
    await disk.flush()
    assert [record.levelname for record in caplog.records] == ["WARNING"]
