"""Turns the settings into the tiers below one device.

`host_cache` and `disk_cache` are totals for a replica. With tp or pp, each rank stores its own
shard of every page, and the ranks of one machine share that machine's disk cache.
"""

import asyncio
import socket
import threading
from typing import NamedTuple

from engine.config import EngineConfig
from engine.core.disk_setup import open_disk
from engine.core.draft_tiers import open_draft_tiers
from engine.core.remote_setup import open_remote
from engine.errors import EngineError
from engine.models.shard import UNSHARDED, Shard
from engine.worker.devices.device import Device
from engine.worker.spec_decode.draft_cache import DraftCache
from engine.worker.startup import LoadedWorker
from tiers.backend import StorageBackend
from tiers.host.tier import HostTier
from tiers.host.transfers import Transfers
from tiers.manager import TierManager
from tiers.memory import available_memory
from tiers.pages import TIERS, Tier
from tiers.sizes import format_size

_STAGING_STEPS = 4  # with no host cache, the arena has room for this many steps' pages


class Tiers(NamedTuple):
    manager: TierManager | None
    page_bytes: int
    """Of a whole page, over all the ranks."""
    capacities: dict[Tier, int]
    """In pages."""
    summary: list[str]
    draft_cache: DraftCache | None = None
    """That of a drafter whose pages have tiers too."""


async def open_tiers(config: EngineConfig, loaded: LoadedWorker, shard: Shard = UNSHARDED) -> Tiers:
    """Every rank must call this, and all get the same capacities."""
    device, pages, page_size = loaded.device, loaded.runner.pages, loaded.limits.page_size
    layout = loaded.runner.cache_layout
    machine, shard_bytes = socket.gethostname(), layout.host_page_bytes
    shards = await asyncio.to_thread(
        shard.all_gather_object, (machine, shard_bytes), tuple[str, int]
    )
    local = [size for name, size in shards if name == machine]
    page_bytes = sum(size for _, size in shards)

    async def least_of_ranks(value: int) -> int:
        return min(await asyncio.to_thread(shard.all_gather_object, value, int))

    # The host has a page of the drafter's beside each of the model's.
    draft_bytes = loaded.drafter.pages.shape[1] if loaded.drafter else 0
    local[0] += draft_bytes
    host_pages = await least_of_ranks(_host_pages(config, device, local, page_bytes + draft_bytes))
    device_pages = len(pages) // len(layout.tables)
    capacities: dict[Tier, int] = {"device": device_pages, "host": host_pages, "disk": 0}
    manager, details = None, dict.fromkeys(TIERS, "")
    remote_summary: list[str] = []
    draft_cache = None
    if config.remote_cache:
        capacities["remote"] = 0  # the store's size is its own affair
    if config.has_peers:
        capacities["peer"] = 0
    if host_pages or config.has_disk or config.remote_cache or config.has_peers:
        step_pages = max(8, loaded.limits.max_tokens // page_size) + layout.snapshot_pages
        staging_pages = _STAGING_STEPS * step_pages
        host = HostTier(host_pages or staging_pages, shard_bytes, caching=host_pages > 0)
        await asyncio.to_thread(host.arena.prefault)
        threading.Thread(target=host.arena.pin, args=[device.pin], daemon=True).start()
        details["host"] = f", on {host.arena.backing}" if host_pages else ""
        backends: list[StorageBackend] = []
        if config.has_disk:
            disk = await open_disk(config, host, shards, machine, max(device_pages, host_pages))
            backends.append(disk.backend)
            capacities["disk"] = await least_of_ranks(disk.capacity_pages)
            details["disk"] = disk.details
        if config.remote_cache:
            remote = await open_remote(config, config.remote_cache, host)
            backends.append(remote.backend)
            remote_summary.append(remote.summary)
        streams = device.stream("up"), device.stream("down")
        transfers = Transfers(pages, host.arena, *streams, layout.pieces(), loaded.runner.layering)
        manager = TierManager(host, transfers, backends)
        if drafter := loaded.drafter:
            draft_cache = drafter.cache
            draft_cache.tiers = await open_draft_tiers(config, device, drafter.pages, manager)
    summary = [
        f"{tier} tier: {capacities[tier] * page_size:,} tokens, "
        f"{format_size(capacities[tier] * page_bytes)}{details[tier]}"
        f"{_gain(capacities, tier, page_size)}"
        for tier in TIERS
    ]
    return Tiers(manager, page_bytes, capacities, summary + remote_summary, draft_cache)


def _gain(capacities: dict[Tier, int], tier: Tier, page_size: int) -> str:
    """A tier also holds what those above it hold, so only the rest of it adds hits."""
    above = [capacities[other] for other in TIERS[: TIERS.index(tier)]]
    if not (above and capacities[tier]):
        return ""
    if (pages := capacities[tier] - max(above)) > 0:
        return f"; it adds {pages * page_size:,} tokens to the tiers above"
    return "; a faster tier is as large, so it adds no hits" + " until a restart" * (tier == "disk")


def _host_pages(config: EngineConfig, device: Device, local: list[int], page_bytes: int) -> int:
    """`local` has the bytes of a page's shard for each of the replica's ranks on this machine."""
    available = available_memory()
    if config.host_bytes is None:
        # On Ray, `dp` counts this machine's devices, and each rank brings one device's share.
        shares = len(local) if config.distributed_executor_backend == "ray" else 1
        return device.default_host_cache(available * shares // config.dp) // sum(local)
    if 0 < config.host_bytes < page_bytes:
        least = format_size(page_bytes)
        raise EngineError(f"host_cache must be 0, or at least one page of {least}")
    if config.host_bytes // page_bytes * sum(local) > available:
        raise EngineError(f"host_cache is more than the {format_size(available)} of free memory")
    return config.host_bytes // page_bytes
