"""How the disk tier scales with its pages, and how near a restore comes to the disk's own speed."""

import argparse
import contextlib
import hashlib
import itertools
import os
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import uvloop

from benchmarks.comparison import Row, alternate, compare, show
from tests.support.server import Server, drop_from_os_cache
from tiers.disk import index
from tiers.disk.backend import DiskBackend
from tiers.disk.segment import Owner, Record, Segment
from tiers.disk.store import DiskStore
from tiers.disk.writer import DiskSettings
from tiers.host.tier import HostTier
from tiers.host.transfers import Transfers
from tiers.manager import TierManager
from tiers.pages import PageRef

_CAP = 1 << 40
_FEW_PAGES = 10_000
_PROMPT_PAGES = 100
_SMALL_PAGE = 1024  # the index does not care how large pages are
_TOKEN_BYTES = {"22.5 KiB": 23_040, "128 KiB": 131_072}


def key(number: int) -> bytes:
    return hashlib.sha256(b"%d" % number).digest()


def fill_index(cache_dir: Path, pages: int) -> None:
    """Prompts of one segment each, in files with no data. What is there already is kept."""
    with mock.patch.dict(index.SETTINGS, sqlite_cache_size=1 << 18):
        folder = DiskStore(cache_dir, _CAP).folder
    starts = iter(range(folder.num_pages, pages, _PROMPT_PAGES))
    while some := list(itertools.islice(starts, 5000)):
        with folder.transact():
            for start in some:
                segment = Segment(_SMALL_PAGE, Owner())
                segment.extend([Record(key(start + n), start, None) for n in range(_PROMPT_PAGES)])
                with Path(folder.file_of(segment.number)).open("wb") as file:
                    file.truncate(segment.size)
                folder.index.put(segment)
    folder.index.close()


def lookup_microseconds(store: DiskStore, pages: int) -> float:
    """Finding a whole prompt, and missing at the page after it."""
    starts = (random.randrange(0, pages, _PROMPT_PAGES) for _ in range(2000))
    prompts = [[*map(key, range(at, at + _PROMPT_PAGES)), os.urandom(32)] for at in starts]
    started = time.perf_counter()
    if {*map(store.reader.count_present, prompts)} != {_PROMPT_PAGES}:
        raise RuntimeError("a stored page was not found")
    return 1e6 * (time.perf_counter() - started) / len(prompts)


def scale(model: str, scratch: Path, pages: int, rounds: int) -> Iterator[Row]:
    counts = {"many": pages, "few": min(_FEW_PAGES, pages // 2)}
    for name, count in counts.items():
        fill_index(scratch / name, count)
    os.sync()
    stores = {name: DiskStore(scratch / name) for name in counts}
    memory: dict[str, list[float]] = {name: [] for name in counts}

    def start(name: str) -> float:
        with Server(model, disk_cache_dir=scratch / name) as server:
            time.sleep(1)  # of the sweep for orphans
            memory[name].append(server.peak_memory() / 2**20)
            return server.seconds_to_ready

    def look_up(name: str, is_cached: bool) -> float:
        drop_from_os_cache(stores[name].folder.index_file.parent)
        if is_cached:
            stores[name].folder.index_file.read_bytes()
        return lookup_microseconds(stores[name], counts[name])

    among = f"{pages:,} pages against {counts['few']:,}"
    yield compare(f"launch to ready, {among}", "s", *alternate(start, [*counts], rounds, int))
    yield compare(f"peak memory, {among}", "MiB", *memory.values())
    for is_cached in (True, False):
        times = alternate(partial(look_up, is_cached=is_cached), [*counts], rounds, int)
        yield compare(
            f"look-up, OS cache {'warm' if is_cached else 'dropped'}, {among}", "µs", *times
        )


def sequential_rate(path: Path) -> float:
    """The better of reading through the OS's cache and past it, in blocks of 8 MiB."""
    buffer, seconds = HostTier(1, 8 << 20).arena.view(0), []
    for flags in (0, os.O_DIRECT):
        drop_from_os_cache(path.parent)
        with contextlib.suppress(OSError), os.fdopen(os.open(path, flags), "rb", 0) as file:
            started = time.perf_counter()
            while file.readinto(buffer):
                pass
            seconds.append(time.perf_counter() - started)
    return path.stat().st_size / min(seconds) / 1e6


async def restore_rate(folder: Path, pages: list[PageRef], page_bytes: int) -> float:
    """From files, through checksums and the host arena, to device pages."""
    host = HostTier(len(pages), page_bytes)
    host.arena.tensor.zero_()
    device, stream = torch.zeros_like(host.arena.tensor), ThreadPoolExecutor(1).submit
    disk = DiskBackend(DiskSettings(folder, _CAP), host)
    await disk.open()
    await disk.flush()
    manager = TierManager(host, Transfers(device, host.arena, stream, stream), [disk])
    drop_from_os_cache(folder)
    started = time.perf_counter()
    found = await manager.fetch(pages)
    if found.tiers != ["disk"] * len(pages):
        raise RuntimeError(f"only {len(found.tiers)} pages were restored: {found.miss}")
    return len(pages) * page_bytes / (time.perf_counter() - started) / 1e6


def restore(scratch: Path, size: int, page_bytes: int, rounds: int) -> list[list[float]]:
    pages = [PageRef(key(n), n, parent=key(n - 1)) for n in range(size // page_bytes)]
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder, content = Path(name), memoryview(os.urandom(page_bytes))
        DiskStore(folder, _CAP).save(dict.fromkeys(pages, content))
        (folder / "plain").write_bytes(os.urandom(size))
        measures = {
            "ours": lambda: uvloop.run(restore_rate(folder, pages, page_bytes)),
            "plain": lambda: sequential_rate(folder / "plain"),
        }
        return alternate(lambda name: measures[name](), [*measures], rounds, int)


def rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    if options.only != "restore":
        yield from scale(options.model, options.keep or scratch, options.pages, options.rounds)
    for name, token_bytes in _TOKEN_BYTES.items() if options.only != "scale" else ():
        rates = restore(scratch, options.restore_mib << 20, 16 * token_bytes, options.rounds)
        yield compare(f"restore at {name} a token, against a sequential read", "MB/s", *rates)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.disk", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dir", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the filled indexes here")
    parser.add_argument("--only", choices=["scale", "restore"])
    parser.add_argument("--pages", type=int, default=10_000_000)
    parser.add_argument("--restore-mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="print each row as JSON")
    options = parser.parse_args()
    torch.set_num_threads(1)  # as in the core
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        show(rows(options, Path(scratch)), options.json)


if __name__ == "__main__":
    main()
