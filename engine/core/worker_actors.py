"""A worker: one device's model and cache tiers, and the two actors that run them."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from engine.core.peers import open_nixl
from engine.core.tier_actor import TierActor
from engine.core.tier_setup import Tiers, open_tiers
from engine.errors import EngineError
from engine.ipc.mailbox import Address, Handler, Mailbox
from engine.models.shard import UNSHARDED, Shard
from engine.protocol import messages as m
from engine.worker.executor import Executor
from engine.worker.startup import LoadedWorker, loading_errors
from engine.worker.tower_runner import TowerRunner


class Worker(NamedTuple):
    """What the scheduler drives: one device, or several ranks that act as one."""

    loaded: LoadedWorker
    tiers: Tiers
    executor: Address[m.ToExecutor]
    tier_actor: Address[m.ToTiers]
    run: Callable[[], Awaitable[object]]
    """Serves both addresses until the tier actor gets `Closed`."""


async def load_model(start: m.StartCore, loading: Callable[[], LoadedWorker]) -> LoadedWorker:
    """Load the model, and restore the adapters and weight updates from before a restart."""
    with loading_errors():
        loaded = await asyncio.to_thread(loading)
    if start.root not in (None, loaded.root) and start.worker_state.weights is None:
        raise EngineError("the model's files have changed since the server started")
    await asyncio.to_thread(loaded.control.restore, start.worker_state)
    return loaded


async def open_worker(
    start: m.StartCore,
    loaded: LoadedWorker,
    scheduler: Address[Any],
    frontend: Address[Any],
    shard: Shard = UNSHARDED,
    make_executor: Callable[..., Executor] = Executor,
) -> Worker:
    started = time.perf_counter()
    tiers = await open_tiers(start.config, loaded, shard)
    nixl = None
    if tiers.manager and start.replica.sockets:
        nixl = await open_nixl(start.config, tiers.manager.host.arena)
        tiers.summary.append(f"peer tier: pages move through {'NIXL' if nixl else 'sockets'}")
    loaded.seconds["tiers"] = time.perf_counter() - started
    executor_inbox, tier_inbox = Mailbox[m.ToExecutor](), Mailbox[m.ToTiers]()
    plans: Address[m.ToExecutor] = executor_inbox
    results, closing = scheduler, contextlib.ExitStack()
    if loaded.tower:
        tower = TowerRunner(loaded.tower, loaded.runner, executor_inbox, scheduler)
        plans, results = Handler(tower.to_executor), Handler(tower.to_scheduler)
        closing.callback(tower.close)

    async def run() -> None:
        executor = make_executor(
            loaded.runner, loaded.control, results, frontend, loaded.speculator
        )
        # Ranks would each choose their own way to load a hit, so they load it before its step.
        arrivals = loaded.runner.arrivals if start.config.devices_per_replica == 1 else None
        for_peers = loaded.runner.departing.departures, nixl
        tier_actor = TierActor(
            tiers.manager,
            scheduler,
            frontend,
            start.replica,
            arrivals,
            tiers.draft_cache,
            *for_peers,
        )
        with closing:
            async with asyncio.TaskGroup() as actors:
                executing = actors.create_task(executor.run(executor_inbox))
                await tier_actor.run(tier_inbox)
                executing.cancel()
        if loaded.tower:
            await asyncio.to_thread(loaded.tower.flush)

    return Worker(loaded, tiers, plans, tier_inbox, run)
