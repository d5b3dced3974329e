"""Remembering what a prefill takes, so that the hits right after a restart have a price."""

import asyncio
import contextlib
import hashlib
from pathlib import Path

import msgspec

from engine.config import EngineConfig, disk_cache_folder, read_cipher
from engine.scheduler.cache_metrics import CacheMetrics, StepTime
from tiers.disk.folder import folder_in


def keep_prefill_time(metrics: CacheMetrics, config: EngineConfig, root: bytes, where: str) -> None:
    """In the disk tier's folder, by model and by `where` it runs. Any fault leaves it unknown."""
    if not config.has_disk:
        return
    name = read_cipher(config.cache_key_file).name(hashlib.sha256(root + where.encode()).digest())
    file = folder_in(disk_cache_folder(config.disk_cache_dir)) / f"kvtier-prefill-{name[:8].hex()}"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        metrics.largest_step = msgspec.json.decode(file.read_bytes(), type=StepTime)
    loop = asyncio.get_running_loop()
    metrics.on_largest_step = lambda step: loop.run_in_executor(None, _write, file, step)


def _write(file: Path, step: StepTime) -> None:
    with contextlib.suppress(OSError):
        file.write_bytes(msgspec.json.encode(step))
