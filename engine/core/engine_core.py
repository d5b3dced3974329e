"""The engine core: the scheduler, the executor and the tier actor on one event loop."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from engine.config import EngineConfig
from engine.core.encoder_core import run_encoder_core
from engine.core.event_publisher import publishing_events
from engine.core.prefill_times import keep_prefill_time
from engine.core.ranks.leader import Leader
from engine.core.speech_core import run_speech_core
from engine.core.worker_actors import Worker, load_model, open_worker
from engine.distributed.lockstep import SchedulerLinks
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
        async with (leader := Leader(start)).open(inbox, frontend) as worker:
            await _serve(start, worker, inbox, frontend, leader.schedulers)


async def _serve(
    start: m.StartCore,
    worker: Worker,
    inbox: Mailbox[m.ToScheduler],
    frontend: Address[Any],
    by_rank: Sequence[SchedulerLinks] = (),
) -> None:
    """There is one scheduler, unless each rank has its own requests and so links in `by_rank`."""
    config, manager, weights = start.config, worker.tiers.manager, worker.loaded.control.weights
    links = by_rank or [SchedulerLinks(inbox, frontend, worker.executor, worker.tier_actor)]
    schedulers = [_scheduler(config, worker, own.tier_actor) for own in links]
    host = manager.host if manager and not by_rank else None
    async with AsyncExitStack() as stack:
        for number, scheduler in enumerate(schedulers, start.replica.index * len(schedulers)):
            events = publishing_events(config.kv_events, number, scheduler.cache, host)
            await stack.enter_async_context(events)
        frontend.send(_ready(worker, len(schedulers)))
        async with asyncio.TaskGroup() as actors:
            for scheduler, own in zip(schedulers, links, strict=True):
                actors.create_task(run_scheduler(scheduler, *own, weights))
            await worker.run()


def _scheduler(config: EngineConfig, worker: Worker, tier_actor: Address[m.ToTiers]) -> Scheduler:
    loaded, tiers = worker.loaded, worker.tiers
    limits, root, model = loaded.limits, loaded.control.root, loaded.model_info
    sizes = limits.page_size, tiers.page_bytes, tiers.capacities
    cache = PrefixCache(root, *sizes, tier_actor, group=model.cache_group)
    keep_prefill_time(cache.metrics, config, root, loaded.summary)
    budget = limits.max_sequences, limits.max_tokens, config.max_loras
    kind = partial(BlockScheduler, model.diffusion) if model.diffusion else Scheduler
    return kind(cache, *budget, config.pipeline_depth, model.short_rope)


def _ready(worker: Worker, num_schedulers: int) -> m.Ready:
    loaded, limits = worker.loaded, worker.loaded.limits
    seconds = ", ".join(f"{name} {took:.1f}" for name, took in loaded.seconds.items())
    return m.Ready(
        vocab_size=loaded.runner.model.vocab_size,
        max_model_len=limits.max_model_len,
        device_cache_tokens=worker.tiers.capacities["device"] * limits.page_size,
        max_num_seqs=limits.max_sequences * num_schedulers,
        summary=[loaded.summary, *worker.tiers.summary, f"seconds to start: {seconds}"],
        root=loaded.root,
        weights=loaded.control.weights,
        model=loaded.model_info,
        page_size=limits.page_size,
        gpu_memory_share=loaded.device.gpu_memory_share(),
    )
