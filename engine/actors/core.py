"""The core: scheduler, executor and tier manager on one event loop."""

import asyncio
import time
from pathlib import Path

import torch

from engine import messages as m
from engine.actors.mailbox import Address, Mailbox
from engine.actors.tier_actor import TierActor
from engine.actors.tier_setup import open_tiers
from engine.errors import EngineError
from engine.executor.actor import Executor
from engine.executor.device import Device
from engine.executor.loading import load
from engine.scheduler.actor import run_scheduler
from engine.scheduler.prefix_cache import PrefixCache
from engine.scheduler.scheduler import Scheduler


async def run_core(
    start: m.Start,
    inbox: Mailbox[m.ToScheduler],
    front: Address[m.ToFront],
    device: Device | None = None,
) -> None:
    """Load the model, say Ready, and serve `inbox` until it says Closed."""
    try:
        loaded = await asyncio.to_thread(load, start.config, Path(start.folder), device)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise EngineError(f"the model does not fit in memory: {error}".partition("\n")[0]) from None
    steward, first_root = loaded.steward, loaded.steward.root
    if start.root not in (None, first_root) and start.holdings.weights is None:
        raise EngineError("the model's files have changed since the server started")
    steward.place = start.replica.index, start.replica.count
    await asyncio.to_thread(steward.restore, start.holdings)
    started = time.perf_counter()
    tiers = await open_tiers(start.config, loaded)
    phases = loaded.seconds | {"tiers": time.perf_counter() - started}
    seconds = ", ".join(f"{name} {took:.1f}" for name, took in phases.items())
    limits = loaded.limits
    to_executor: Mailbox[m.ToExecutor] = Mailbox()
    to_tiers: Mailbox[m.ToTiers] = Mailbox()
    page_bytes = loaded.runner.pages.shape[1]
    cache = PrefixCache(steward.root, limits.page_size, page_bytes, tiers.capacities, to_tiers)
    scheduler = Scheduler(cache, limits.max_sequences, limits.max_tokens, start.config.max_loras)

    front.send(
        m.Ready(
            vocab_size=loaded.runner.model.vocab_size,
            max_model_len=limits.max_model_len,
            device_cache_tokens=cache.pool.size * limits.page_size,
            max_num_seqs=limits.max_sequences,
            summary=[loaded.summary, *tiers.summary, f"seconds to start: {seconds}"],
            root=first_root,
            weights=steward.weights,
            model=loaded.facts,
        )
    )
    async with asyncio.TaskGroup() as actors:
        executor = actors.create_task(
            Executor(loaded.runner, steward, inbox, front, loaded.speculator).run(to_executor)
        )
        actors.create_task(
            run_scheduler(scheduler, inbox, front, to_executor, to_tiers, steward.weights)
        )
        await TierActor(tiers.manager, inbox, front, start.replica).run(to_tiers)
        executor.cancel()
