"""The arena, its size, and copies to and from it."""

import mmap
from pathlib import Path
from resource import RUSAGE_THREAD, getrusage

import pytest

from engine_kernels import system
from tiers.host.arena import Arena
from tiers.host.transfers import contiguous_runs
from tiers.memory import available_memory

THP = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def test_the_arena_has_exactly_the_size_asked_for():
    pages = Arena(33, 1000)
    pages.view(32)[:] = b"x" * 1000
    assert pages.tensor.shape == (33, 1000)
    assert pages.tensor.sum() == pages.tensor[32].sum() == 1000 * ord("x")


def test_reserved_hugepages_are_tried_first(monkeypatch):
    real, flags_seen = mmap.mmap, []

    def granting(fileno, size, flags):
        flags_seen.append(flags)
        return real(fileno, size, flags=mmap.MAP_PRIVATE)

    monkeypatch.setattr(mmap, "mmap", granting)
    assert Arena(4, 4096).backing == "reserved hugepages"
    assert flags_seen == [mmap.MAP_PRIVATE | 0x40000]


@pytest.mark.skipif(not THP.exists() or "[never]" in THP.read_text(), reason="no hugepages here")
def test_the_backing_is_what_was_obtained_not_what_was_asked_for(monkeypatch):
    monkeypatch.setattr(system, "_MAP_HUGETLB", 0x40000 | 31 << 26)  # a size that no system has
    assert Arena(64, 1 << 20).backing == "transparent hugepages"
    monkeypatch.setattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NOHUGEPAGE)
    assert Arena(64, 1 << 20).backing == "plain pages"


def test_slabs_cover_the_arena_and_share_no_system_page():
    slabs = []
    Arena(100, 3072, slab_bytes=40_000).pin(slabs.append)
    assert sum(len(slab) for slab in slabs) == 100
    assert {slab.data_ptr() % mmap.PAGESIZE for slab in slabs} == {0}


def test_neighbours_are_copied_together_but_never_across_slabs():
    pairs = [(5, 3), (3, 1), (4, 2), (6, 4), (7, 5), (9, 6), (10, 0)]
    assert contiguous_runs(pairs, slab_pages=4) == [[3, 1, 3], [6, 4, 2], [9, 6, 1], [10, 0, 1]]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "1000\n",
            "sys/fs/cgroup/pod/memory.current": "700\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/unseen\n3:cpu,cpuacct:/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/a/b\n",
            "proc/self/mountinfo": "30 25 0:26 /docker/a /groups ro - cgroup cgroup rw,memory\n",
            "groups/b/memory.limit_in_bytes": "1000\n",
            "groups/b/memory.usage_in_bytes": "500\n",
        },
    ],
    ids=["v2", "v1", "nested in a container"],
)
def test_a_containers_limit_bounds_the_available_memory(tmp_path, files):
    assert available_memory(tmp_path) > 1 << 20
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert available_memory(tmp_path) == 500


def test_prefaulting_the_arena_keeps_its_contents():
    arena = Arena(64, 1 << 20)
    arena.tensor[40, 5], before = 7, getrusage(RUSAGE_THREAD).ru_minflt
    arena.prefault()
    assert getrusage(RUSAGE_THREAD).ru_minflt - before >= 20  # one for each hugepage, at least
    assert arena.tensor[40, 5] == 7
