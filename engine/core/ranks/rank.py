"""One rank: a device with its shard of the model, its executor and its own tiers."""

import asyncio
import hashlib
import logging
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.core.worker_actors import Worker, load_model, open_worker
from engine.distributed import messages as rm
from engine.distributed.collectives import RankSyncError, RelayedStore, Rendezvous
from engine.distributed.data_parallel import DataParallelExecutor, DataParallelShard
from engine.distributed.devices import with_rank_device
from engine.distributed.rank_control import RankControl
from engine.distributed.rank_shard import RankShard
from engine.errors import EngineError
from engine.ipc.mailbox import Address, Handler
from engine.models.config import read_config
from engine.protocol import messages as m
from engine.protocol.chunk import Chunk
from engine.protocol.stats import Stats
from engine.worker.devices.selection import open_device
from engine.worker.executor import Executor
from engine.worker.startup import LoadedWorker, load
from tiers.pages import PageRef

log = logging.getLogger("kvtier")


class Rank:
    """The core sends to this. A rank stores its shard of each page under a key of its own."""

    worker: Worker

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._started: asyncio.Future[rm.StartRank] = self._loop.create_future()
        self._store = RelayedStore(self._publish)

    def send(self, message: rm.ToRank) -> None:
        match message:
            case rm.ForExecutor(m.StepPlan() as plan):
                chunks = list(map(self._translate_chunk, plan.chunks))
                self.worker.executor.send(replace(plan, chunks=chunks))
            case rm.ForExecutor(inner):
                self.worker.executor.send(inner)
            case rm.CutSteps():
                self.worker.executor.send(message)  # type: ignore[arg-type]
            case rm.ForTiers(move) if isinstance(move, m.PageTransfer):
                pages = list(map(self._translate_page, move.pages))
                if isinstance(move, m.Fetch):
                    move = replace(move, probes=list(map(self._translate_key, move.probes)))
                self.worker.tier_actor.send(replace(move, pages=pages))
            case rm.ForTiers(other):
                self.worker.tier_actor.send(other)
            case rm.StoreEntry(key, value):
                self._store.set_local(key, value)
            case rm.StartRank():
                self._started.set_result(message)

    async def run(self, core: Address[Any]) -> None:
        """Load and serve. The last message to the core is `RankDone` or `Failed`."""
        self._core = core
        try:
            await self._serve(await self._started)
        except Exception as error:
            core.send(m.Failed(describe_error(error)))
        else:
            core.send(rm.RankDone())
        finally:
            self._store.close()

    async def _serve(self, message: rm.StartRank) -> None:
        start = _with_rank_sockets(with_rank_device(message.start, message.rank), message.rank)
        self._key_mask = int.from_bytes(hashlib.sha256(b"shard %d" % message.rank).digest())
        loaded = await load_model(start, partial(self._load, start, message))
        replies = Handler(self._reply)
        executor: Callable[..., Executor] = Executor
        if isinstance(self._shard, DataParallelShard):  # whose pages are whole, and suit any rank
            executor, self._key_mask = partial(DataParallelExecutor, self._shard), 0
        self.worker = await open_worker(start, loaded, replies, replies, self._shard, executor)
        control, tiers = loaded.control, self.worker.tiers
        state = socket.gethostname(), control.root, control.weights, control.worker_state()
        self._core.send(rm.RankReady(*state, tiers.page_bytes, tiers.capacities))
        await self.worker.run()

    def _load(self, start: m.StartCore, message: rm.StartRank) -> LoadedWorker:
        """This must all run on one thread, since CUDA's current device is per thread."""
        config, folder = start.config, Path(start.folder)
        device = open_device(config, read_config(folder, config.hf_overrides))
        rendezvous = Rendezvous(self._store, message.rank, message.address)
        kind = DataParallelShard if config.enable_dp_attention else RankShard
        self._shard = kind(config, device.ops, rendezvous)
        return load(config, folder, device, self._shard, partial(RankControl, self._shard))

    def _reply(self, message: object) -> None:
        match message:
            case m.HoldForPeer(number, keys):
                message = m.HoldForPeer(number, list(map(self._translate_key, keys)))
            case m.GetStats(stats=Stats() as stats) if self._shard.placement:
                stats.experts = self._shard.placement.stats()
        self._core.send(message)

    def _translate_chunk(self, chunk: Chunk) -> Chunk:
        pages = [(self._translate_key(key), page) for key, page in chunk.pages_for_peer]
        return replace(chunk, pages_for_peer=pages)

    def _translate_page(self, page: PageRef) -> PageRef:
        parent = page.parent and self._translate_key(page.parent)
        return page._replace(key=self._translate_key(page.key), parent=parent)

    def _translate_key(self, key: bytes) -> bytes:
        """Turn a page's key into the key of this rank's shard, or the reverse."""
        return (int.from_bytes(key) ^ self._key_mask).to_bytes(len(key))

    def _publish(self, key: str, value: bytes) -> None:
        self._loop.call_soon_threadsafe(self._core.send, rm.StoreEntry(key, value))


def _with_rank_sockets(start: m.StartCore, rank: int) -> m.StartCore:
    """A rank fetches pages from the same rank of other replicas, so each rank has a folder."""
    if not start.replica.sockets or start.replica.placement:  # on Ray, its actor has made one
        return start
    folder = Path(start.replica.sockets, f"rank{rank}")
    folder.mkdir(exist_ok=True)
    return replace(start, replica=replace(start.replica, sockets=str(folder)))


def describe_error(error: BaseException) -> str:
    """Return a one-line cause, and log the traceback of an unexpected error."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if not isinstance(error, EngineError | OSError | RankSyncError):
        log.error("Something unforeseen has failed", exc_info=error)
    return str(error).partition("\n")[0] or repr(error)
