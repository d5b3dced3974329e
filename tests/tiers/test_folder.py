"""A folder keeps its cap, and nothing that is not ours is deleted from it."""

import asyncio
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.core import open_core
from tests.support.disk import CAP, PAGE, RECORD, chain, present, segment_files
from tiers.disk import maintenance
from tiers.disk.backend import DiskBackend
from tiers.disk.cap import CAP_FILE, default_cap
from tiers.disk.folder import CacheFolder
from tiers.disk.store import DiskStore
from tiers.disk.writer import DiskSettings
from tiers.host.tier import HostTier

GIB = 1 << 30


def fill(folder, pages=30):
    store = DiskStore(folder)
    store.resize(10 * CAP)
    store.save(chain("a", pages, 1))
    store.folder.index.close()


async def start(folder, capacity, resize):
    disk = DiskBackend(DiskSettings(folder, capacity, resize), HostTier(4, PAGE))
    await disk.open()
    await disk.flush()
    return disk.store


@pytest.mark.parametrize(("free", "above", "cap"), [(900, 1, 10), (900, 64, 256), (100, 64, 50)])
def test_the_default_cap_follows_the_tiers_above_within_free_space(monkeypatch, free, above, cap):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free * GIB))
    assert default_cap(Path("cache"), above * GIB) == cap * GIB


async def test_an_engine_sizes_the_folder_and_says_what_each_tier_adds(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tiers.disk.cap.LEAST_DEFAULT", 0)
    settings = {"disk_cache": None, "host_cache": "16MiB", "device_cache_tokens": 256}
    async with open_core(tiny, disk_cache_dir=tmp_path / "new/cache", **settings) as core:
        stats, summary = await core.settle(), "\n".join(core.ready.result().summary)
    assert 4 * (16 << 20) < stats.disk.capacity_bytes < 6 * (16 << 20)
    assert re.findall(r"(\w+) tier: .*it adds [\d,]+ tokens", summary) == ["host", "disk"]


async def test_an_engine_says_when_its_folder_cannot_be_made(tiny, tmp_path):
    (tmp_path / "file").touch()
    async with open_core(tiny, disk_cache_dir=tmp_path / "file/cache", disk_cache="1GiB") as core:
        assert "which cannot be used" in "\n".join(core.ready.result().summary)


def test_a_cap_that_nobody_chose_only_grows(tmp_path):
    caps = [DiskStore(tmp_path, default * CAP).capacity / CAP for default in (2, 1, 3, 0)]
    assert caps == [2, 2, 3, 3]


@pytest.mark.parametrize("default", [CAP, 100 * CAP], ids=["smaller", "larger"])
async def test_the_default_leaves_a_chosen_cap_alone(tmp_path, default):
    fill(tmp_path)
    store = await start(tmp_path, default, resize=False)
    assert store.save(chain("b", 5, 2)) == (5, 0, 0)
    assert (store.capacity, maintenance.stats(tmp_path)["cap"]) == (10 * CAP, 10 * CAP)


@pytest.mark.parametrize("cap", [None, "", "nonsense", str(CAP)])
async def test_a_folder_with_no_cap_or_beyond_it_opens_whole(tmp_path, cap):
    fill(tmp_path)
    (tmp_path / "v2" / CAP_FILE).unlink()
    if cap is not None:
        (tmp_path / "v2" / CAP_FILE).write_text(cap)
    store = await start(tmp_path, CAP, resize=False)
    assert present(store, "a") == 30
    assert store.save(chain("b", 2, 2)) == (2, 0, 2)


async def test_a_lower_cap_removes_the_lowest_pages_and_says_so(tmp_path, caplog):
    fill(tmp_path)
    store = await start(tmp_path, CAP, resize=True)
    assert present(store, "a") == segment_files(tmp_path)[0].stat().st_size / RECORD == 10
    assert f"Removed the 20 lowest-ranked of the 30 pages in {str(tmp_path)!r}" in caplog.text
    assert maintenance.stats(tmp_path)["cap"] == CAP


@pytest.mark.parametrize("has_cap", [True, False])
def test_a_cap_is_not_lowered_until_other_processes_have_left(tmp_path, caplog, has_cap):
    fill(tmp_path)
    if not has_cap:
        (tmp_path / "v2" / CAP_FILE).unlink()
    code = "import diskcache, sys; c = diskcache.Cache(sys.argv[1]); print(c['pages']); input()"
    command = [sys.executable, "-uc", code, tmp_path / "v2/kvtier-index"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"30\n"
        store = DiskStore(tmp_path)
        store.resize(CAP)
        assert (store.save(chain("b", 1, 2)), store.folder.num_pages) == ((1, 0, 0), 31)
        assert "another process is using it" in caplog.text
        other.kill()
    store.resize(CAP)
    assert store.folder.num_pages == 10


async def test_replicas_that_start_together_lower_the_cap(tmp_path):
    fill(tmp_path)
    await asyncio.gather(*(start(tmp_path, CAP, resize=True) for _ in range(3)))
    assert maintenance.stats(tmp_path)["cap"] == CAP


def test_a_raised_cap_reaches_those_that_have_the_folder_open(tmp_path):
    first = DiskStore(tmp_path, CAP)
    DiskStore(tmp_path, CAP).resize(10 * CAP)
    assert first.save(chain("a", 30, 1))[0] == 30


def test_a_sweep_cuts_what_the_index_lacks_and_leaves_a_foreign_file(tmp_path):
    fill(tmp_path, 3)
    (ours,) = segment_files(tmp_path)
    with ours.open("ab") as cut_off:
        cut_off.write(bytes(PAGE))
    ours.with_name(f"{7:016x}.kvseg").write_bytes(bytes(PAGE))
    (theirs := ours.with_name("notes.txt")).write_text("my notes")
    list(DiskStore(tmp_path).folder.remove_orphans())
    assert (segment_files(tmp_path), ours.stat().st_size) == ([ours, theirs], 3 * RECORD)


@pytest.mark.parametrize("name", ["cache.db", "history.db"])
def test_an_index_that_is_not_a_database_is_replaced(tmp_path, name):
    fill(tmp_path / "old", 3)
    folder = shutil.copytree(tmp_path / "old", tmp_path / "new", ignore=lambda *_: [f"{name}-wal"])
    (folder / "v2/kvtier-index" / name).write_bytes(b"nonsense" * 1000)
    store = DiskStore(folder, CAP)
    list(store.folder.remove_orphans())
    assert store.save(chain("a", 2, 1))[0] == 2
    assert [path.stat().st_size for path in segment_files(folder)] == [2 * RECORD]


@pytest.mark.parametrize("name", ["cache.db", "history.db"])
@pytest.mark.parametrize("by", ["a new folder", "a new thread"])
def test_a_deleted_database_does_not_share_its_mapped_file_with_the_next(tmp_path, name, by):
    """SQLite would truncate that file, and a reader of the old one would die of SIGBUS."""
    old = CacheFolder(tmp_path)
    mapped = old.index_file.with_name(f"{name}-shm")
    inode = mapped.stat().st_ino
    old.index_file.with_name(name).unlink()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(old.volume if by == "a new thread" else lambda: CacheFolder(tmp_path))
    assert not mapped.exists() or mapped.stat().st_ino != inode
    assert CacheFolder(tmp_path).num_pages == 0
