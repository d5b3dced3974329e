"""The tiers of a drafter's pages, which differ in size from the served model's."""

import asyncio
import threading

from torch import Tensor

from engine.config import EngineConfig, disk_cache_folder, read_cipher
from engine.core.remote_setup import open_remote
from engine.worker.devices.device import Device
from tiers.backend import StorageBackend
from tiers.disk.backend import DiskBackend
from tiers.disk.writer import DiskSettings
from tiers.host.tier import HostTier
from tiers.host.transfers import Transfers
from tiers.manager import TierManager


async def open_draft_tiers(
    config: EngineConfig, device: Device, pages: Tensor, target: TierManager
) -> TierManager:
    """A host tier of as many pages as `target`'s, above the same folder and remote store."""
    host = HostTier(target.host.pool.size, pages.shape[1], target.host.caching)
    await asyncio.to_thread(host.arena.prefault)
    threading.Thread(target=host.arena.pin, args=[device.pin], daemon=True).start()
    backends: list[StorageBackend] = []
    if config.has_disk:
        folder, cipher = (
            disk_cache_folder(config.disk_cache_dir),
            read_cipher(config.cache_key_file),
        )
        name = f"{config.model} (drafts by {config.speculate})"
        # With no cap of its own, it keeps to the one that the model's tier gives the folder.
        backends.append(disk := DiskBackend(DiskSettings(folder, 0, False, cipher, name), host))
        await disk.open()
    if config.remote_cache:
        backends.append((await open_remote(config, config.remote_cache, host)).backend)
    streams = device.stream("drafts-up"), device.stream("drafts-down")
    return TierManager(host, Transfers(pages, host.arena, *streams), backends)
