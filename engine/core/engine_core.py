"""The engine core: the scheduler, the executor and the tier actor on one event loop."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Any

from engine.core.encoder_core import run_encoder_core
from engine.core.event_publisher import publishing_events
from engine.core.prefill_times import keep_prefill_time
from engine.core.ranks.leader import Leader
from engine.core.speech_core import run_speech_core
from engine.core.worker_actors import Worker, load_model, open_worker
from engine.ipc.mailbox import Address, Mailbox
from engine.models.config import read_config
from engine.models.encoders import is_encoder
from engine.models.whisper import is_whisper
from engine.protocol import messages as m
from engine.scheduler.actor import run_scheduler
from engine.scheduler.block_diffusion import BlockScheduler
from engine.scheduler.prefix_cache import PrefixCache
from engine.scheduler.scheduler import Scheduler
from engine.worker.devices.device import Device
from engine.worker.startup import load


async def run_core(
    start: m.StartCore,
    inbox: Mailbox[m.ToScheduler],
    frontend: Address[m.ToFrontend],
    device: Device | None = None,
) -> None:
    """Load the model, send `Ready`, and serve `inbox` until it gets `Closed`."""
    config = read_config(Path(start.folder), start.config.hf_overrides)
    if is_encoder(config):
        await run_encoder_core(start, config, inbox, frontend, device)
    elif is_whisper(config):
        await run_speech_core(start, config, inbox, frontend, device)
    elif start.config.devices_per_replica == 1:
        loaded = await load_model(start, partial(load, start.config, Path(start.folder), device))
        await _serve(start, await open_worker(start, loaded, inbox, frontend), inbox, frontend)
    else:
        async with Leader(start).open(inbox, frontend) as worker:
            await _serve(start, worker, inbox, frontend)


async def _serve(
    start: m.StartCore, worker: Worker, inbox: Mailbox[m.ToScheduler], frontend: Address[Any]
) -> None:
    loaded, tiers, executor, tier_actor, run_worker = worker
    config, limits, root = start.config, loaded.limits, loaded.control.root
    sizes = limits.page_size, tiers.page_bytes, tiers.capacities
    cache = PrefixCache(root, *sizes, tier_actor, group=loaded.model_info.cache_group)
    keep_prefill_time(cache.metrics, config, root, loaded.summary)
    budget = limits.max_sequences, limits.max_tokens, config.max_loras
    diffusion = loaded.model_info.diffusion
    kind = partial(BlockScheduler, diffusion) if diffusion else Scheduler
    scheduler = kind(cache, *budget, config.pipeline_depth, loaded.model_info.short_rope)
    weights, host = loaded.control.weights, tiers.manager.host if tiers.manager else None
    events = publishing_events(config.kv_events, start.replica.index, cache, host)
    async with events, asyncio.TaskGroup() as actors:
        frontend.send(_ready(worker))
        actors.create_task(run_scheduler(scheduler, inbox, frontend, executor, tier_actor, weights))
        await run_worker()


def _ready(worker: Worker) -> m.Ready:
    loaded, limits = worker.loaded, worker.loaded.limits
    seconds = ", ".join(f"{name} {took:.1f}" for name, took in loaded.seconds.items())
    return m.Ready(
        vocab_size=loaded.runner.model.vocab_size,
        max_model_len=limits.max_model_len,
        device_cache_tokens=worker.tiers.capacities["device"] * limits.page_size,
        max_num_seqs=limits.max_sequences,
        summary=[loaded.summary, *worker.tiers.summary, f"seconds to start: {seconds}"],
        root=loaded.root,
        weights=loaded.control.weights,
        model=loaded.model_info,
        page_size=limits.page_size,
        gpu_memory_share=loaded.device.gpu_memory_share(),
    )
