"""The primary frontend's side: taking workers' requests, and sending their outputs back."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from engine.errors import EngineError
from engine.frontend.adapter_registry import AdapterLease
from engine.frontend.primary import PrimaryFrontend
from engine.frontend.tokenizer_actor import RequestState
from engine.frontend.workers import messages as w
from engine.ipc.mailbox import Handler, Link
from engine.protocol import messages as m
from engine.protocol.core_output import Output

_BARRIER_SECONDS = 10


class WorkerHub:
    def __init__(self, frontend: PrimaryFrontend) -> None:
        self.frontend = frontend
        self.workers: set[_Worker] = set()
        self.num_joined = 0
        frontend.adapters.on_change.append(self._share_state)
        frontend.on_cache_cleared.append(self._clear_caches)

    @contextlib.asynccontextmanager
    async def listening(self, path: Path) -> AsyncIterator[None]:
        server = await asyncio.get_running_loop().create_unix_server(lambda: _Worker(self), path)
        try:
            yield
        finally:
            server.close()
            for worker in self.workers:
                worker.close()

    async def barrier(self) -> None:
        """Wait until every worker knows of the changes so far. A stuck one learns when it wakes."""
        self._share_state()
        if answers := [worker.barrier() for worker in self.workers]:
            await asyncio.wait(answers, timeout=_BARRIER_SECONDS)

    def _share_state(self) -> None:
        for worker in self.workers:
            worker.share_state()

    def _clear_caches(self) -> None:
        for worker in self.workers:
            worker.send(w.CacheCleared())


class _Worker(Link):
    """One worker's connection. When it closes, the worker's requests are aborted."""

    def __init__(self, hub: WorkerHub) -> None:
        super().__init__(w.FromWorker, Handler(self._handle))
        self.request_ids: dict[int, int] = {}
        """From the worker's id for a request to the primary's."""
        self._hub, self._frontend = hub, hub.frontend
        self._outputs: list[Output] = []
        self._leases: dict[int, AdapterLease] = {}
        self._barriers = deque[asyncio.Future[None]]()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        frontend, config = self._frontend, self._frontend.config
        self._hub.workers.add(self)
        self._hub.num_joined += 1
        if config.seed is not None:  # or all workers would give their requests the same seeds
            config = replace(config, seed=config.seed + self._hub.num_joined)
        self.send(w.Welcome(config, str(frontend.folder), frontend.core))
        self.share_state()

    def share_state(self) -> None:
        registry = self._frontend.adapters
        leases = {name: registry.lease(name) for name in registry.names}
        self._leases |= {lease.adapter.number: lease for lease in leases.values()}
        adapters = {name: lease.adapter for name, lease in leases.items()}
        self.send(w.SharedState(adapters, self._frontend.max_requests))

    def barrier(self) -> asyncio.Future[None]:
        self._barriers.append(answer := asyncio.get_running_loop().create_future())
        self.send(w.Barrier())
        return answer

    def add_output(self, output: Output) -> None:
        """A step's outputs leave together."""
        if not self._outputs:
            asyncio.get_running_loop().call_soon(self.flush)
        self._outputs.append(output)

    def flush(self) -> None:
        if outputs := self._outputs:
            self._outputs = []
            self.send(m.Outputs(outputs))

    def _handle(self, message: w.FromWorker | m.Closed) -> None:
        actor = self._frontend.actor_inbox
        match message:
            case m.Submit(theirs):
                message.request_id = self.request_ids[theirs] = next(self._frontend.request_ids)
                actor.send(RequestState(message, _WorkerReply(self, theirs)))
            case m.ReplyEnded(theirs, called_tool) if theirs in self.request_ids:
                actor.send(m.ReplyEnded(self.request_ids[theirs], called_tool))
            case m.Abort(theirs) if theirs in self.request_ids:  # the last word on every request
                actor.send(m.Abort(self.request_ids.pop(theirs)))
            case w.AdapterReleased(number):
                del self._leases[number]
            case w.Barrier():
                self._barriers.popleft().set_result(None)
            case m.Closed():
                self._hub.workers.discard(self)
                while self.request_ids:
                    actor.send(m.Abort(self.request_ids.popitem()[1]))
                while self._barriers:
                    self._barriers.pop().set_result(None)
                self._leases.clear()


class _WorkerReply:
    def __init__(self, worker: _Worker, request_id: int) -> None:
        self._worker, self._request_id = worker, request_id

    def start(self, version: str) -> None:
        self._worker.send(w.Started(self._request_id, version))

    def deliver(self, output: Output) -> None:
        output.request_id = self._request_id
        self._worker.add_output(output)

    def end(self, error: EngineError | None = None) -> None:
        if error:
            self._worker.flush()
            self._worker.send(w.Rejected(self._request_id, type(error).__name__, str(error)))
