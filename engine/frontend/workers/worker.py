"""A worker's side: a frontend whose tokenizer actor and cores are the primary's."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator
from pathlib import Path

from engine.errors import EngineError, Overloaded, Unavailable
from engine.frontend.adapter_registry import AdapterLease, Adapters
from engine.frontend.frontend import Frontend
from engine.frontend.pacing import with_outputs_joined
from engine.frontend.preprocessor import TextAssets, load_text_assets
from engine.frontend.reply import Reply
from engine.frontend.tokenizer_actor import RequestState
from engine.frontend.tracing import Tracer, open_tracer
from engine.frontend.workers import messages as w
from engine.ipc.mailbox import Handler, Link, Mailbox
from engine.protocol import messages as m
from engine.protocol.core_request import Adapter

_ERRORS = {kind.__name__: kind for kind in (Overloaded, Unavailable)}
_STOPPED = "the engine has stopped"


@contextlib.asynccontextmanager
async def open_worker_frontend(hub: Path) -> AsyncIterator[Frontend]:
    """`hub` is the socket on which a `WorkerHub` listens."""
    inbox: Mailbox[w.ToWorker | m.Closed] = Mailbox()
    link = Link(w.ToWorker, inbox)
    await asyncio.get_running_loop().create_unix_connection(lambda: link, str(hub))
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(link.close)
        welcome, *early = await inbox.receive()
        if not isinstance(welcome, w.Welcome):
            raise EngineError(_STOPPED)
        tracer = await stack.enter_async_context(open_tracer(welcome.config))
        assets = await asyncio.to_thread(load_text_assets, welcome.config, Path(welcome.folder))
        frontend = WorkerFrontend(welcome, assets, link, tracer)
        for message in early:
            frontend.on_message(message)
        stack.callback(asyncio.create_task(frontend.run(inbox)).cancel)
        stack.push_async_callback(frontend.close)
        yield frontend


class WorkerFrontend(Frontend):
    adapters: "_MirroredAdapters"

    def __init__(
        self, welcome: w.Welcome, assets: TextAssets, hub: Link, tracer: Tracer | None
    ) -> None:
        self._hub, self._max_requests = hub, 0
        self._replies: dict[int, Reply] = {}
        actor, adapters = Handler(self._to_hub), _MirroredAdapters(hub)
        super().__init__(welcome.config, assets, welcome.core, actor, adapters, tracer)

    @property
    def healthy(self) -> bool:
        return not self._closed

    @property
    def max_requests(self) -> int:
        return self._max_requests

    async def run(self, inbox: Mailbox[w.ToWorker | m.Closed]) -> None:
        while True:
            for message in with_outputs_joined(await inbox.receive()):
                self.on_message(message)

    def on_message(self, message: w.ToWorker | m.Closed) -> None:
        match message:
            case m.Outputs(outputs):
                for output in outputs:
                    if reply := self._replies.get(output.request_id):
                        reply.deliver(output)
            case w.Started(request_id, version) if request_id in self._replies:
                self._replies[request_id].start(version)
            case w.Rejected(request_id, kind, reason):
                self._end(request_id, _ERRORS.get(kind, EngineError)(reason))
            case w.SharedState(adapters, max_requests):
                self.adapters.update(adapters)
                self._max_requests = max_requests
            case w.CacheCleared():
                self.clear_token_cache()
            case w.Barrier():
                self._hub.send(message)
            case m.Closed():
                self._closed = True
                for request_id in list(self._replies):
                    self._end(request_id, Unavailable(_STOPPED))

    def _to_hub(self, message: RequestState | m.Abort | m.ReplyEnded) -> None:
        if isinstance(message, RequestState):
            self._replies[message.message.request_id] = message.reply
            self._hub.send(message.message)
        elif isinstance(message, m.Abort):
            self._end(message.request_id)
        else:
            self._hub.send(message)

    def _end(self, request_id: int, error: EngineError | None = None) -> None:
        if reply := self._replies.pop(request_id, None):
            self._hub.send(m.Abort(request_id))
            reply.end(error)


class _MirroredAdapters(Adapters):
    """The hub keeps an adapter loaded until this worker's last lease of it has been dropped."""

    def __init__(self, hub: Link) -> None:
        super().__init__()
        self._hub, self._loop = hub, asyncio.get_running_loop()

    def update(self, adapters: dict[str, Adapter]) -> None:
        known = {lease.adapter: lease for lease in self._leases.values()}
        self._leases = {
            name: known.get(adapter) or self._new_lease(adapter)
            for name, adapter in adapters.items()
        }

    def _new_lease(self, adapter: Adapter) -> AdapterLease:
        lease = AdapterLease(adapter)
        weakref.finalize(lease, self._on_dropped, adapter.number).atexit = False
        return lease

    def _on_dropped(self, number: int) -> None:
        """Called on whichever thread dropped the last reference."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._hub.send, w.AdapterReleased(number))
