"""Turns the settings into one rank's disk tier. The ranks of a machine share its folder."""

import logging
from typing import NamedTuple

from engine.config import EngineConfig, disk_cache_folder, read_cipher
from engine.errors import EngineError
from tiers.disk.backend import DiskBackend
from tiers.disk.cap import default_cap
from tiers.disk.index import JOURNAL_BYTES
from tiers.disk.segment import record_size
from tiers.disk.writer import DiskSettings
from tiers.host.tier import HostTier
from tiers.sizes import format_size

log = logging.getLogger("kvtier")

_CAP_TOO_SMALL = "The cap of %r, %s, is too small for this model's pages: raise it with disk_cache"


class OpenedDisk(NamedTuple):
    backend: DiskBackend
    capacity_pages: int
    details: str
    """For the log."""


async def open_disk(
    config: EngineConfig,
    host: HostTier,
    shards: list[tuple[str, int]],
    machine: str,
    pages_above: int,
) -> OpenedDisk:
    """`shards` has each rank's machine, and the bytes of its shard of a page."""
    local = [record_size(size) for name, size in shards if name == machine]
    folder = disk_cache_folder(config.disk_cache_dir)
    if config.disk_bytes:
        cap = _machine_cap(config.disk_bytes, shards, sum(local))
    else:
        cap = default_cap(folder, config.dp * pages_above * sum(local))
    cipher = read_cipher(config.cache_key_file)
    disk = DiskBackend(
        DiskSettings(folder, cap, bool(config.disk_bytes), cipher, config.model), host
    )
    await disk.open()
    stats = disk.stats()
    capacity_pages = max(0, stats.capacity_bytes - JOURNAL_BYTES) // sum(local)
    if capacity_pages < 2:
        log.warning(_CAP_TOO_SMALL, str(folder), format_size(stats.capacity_bytes))
    pages = stats.cached_pages // len(local)
    state = "cannot be used for now" if stats.failing else f"holds {pages:,} pages"
    return OpenedDisk(disk, capacity_pages, f", in {str(folder)!r}, which {state}")


def _machine_cap(total: int, shards: list[tuple[str, int]], local_bytes: int) -> int:
    """This machine's share of `disk_cache` is its share of each page's bytes."""
    page_bytes = sum(record_size(size) for _, size in shards)
    journals = JOURNAL_BYTES * len({machine for machine, _ in shards})
    if total < (least := journals + 2 * page_bytes):
        raise EngineError(f"disk_cache must be 0, or at least {format_size(least)} for this model")
    return JOURNAL_BYTES + (total - journals) * local_bytes // page_bytes
