"""Sending each request to a replica, and arranging where its missing pages come from. No I/O."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from engine.config import EngineConfig
from engine.core.supervisor import Supervisor
from engine.ipc.mailbox import Address
from engine.protocol import messages as m
from engine.protocol.core_output import Output
from engine.replicas.fingerprints import fingerprints_of
from engine.replicas.routing import Load, Route, Router

State = Literal["starting", "ready", "serving", "draining", "restarting", "failed", "gone"]
"""A "ready" replica has loaded, but waits for the outcome of a command that it was not sent."""

_MAX_LOCAL_PREFILL = 2048  # tokens; more would hold up a decode replica's streams for too long
_MAX_FINISHED = 4096


@dataclass(eq=False)
class ReplicaHandle:
    index: int
    prefill: bool
    supervisor: Supervisor
    state: State = "starting"
    ready: m.Ready | None = None
    stale: bool = False
    """It missed a command while loading, so it must be restarted before it serves."""
    missed_clears: set[bytes | None] = field(default_factory=set)
    """The `ClearCache.tenant` of each that was sent while it was down."""
    lost_weights: bool = False
    """It started after a weight broadcast, which cannot be replayed."""
    load: Load = field(init=False)
    external_requests: int = 0
    """How many of its requests came from other frontends."""

    @property
    def active(self) -> bool:
        return self.state in ("serving", "draining")


@dataclass(slots=True, eq=False)
class _Request:
    submit: m.Submit
    route: Route
    num_tokens: int
    has_output: bool = False
    prefill: "_Request | None" = None
    """The request that is computing this one's prompt on a prefill replica."""
    parent: "_Request | None" = None
    """The reverse of `prefill`."""

    @property
    def replica(self) -> int:
        return self.route.load.replica


class Dispatcher:
    """Every request goes to a decode replica first. If that reports `PagesMissing`, the reply
    names a peer that has the pages, or a prefill replica that has just been given the prompt.
    """

    def __init__(self, config: EngineConfig, owner: Address[Any]) -> None:
        self.router = Router(config.routing)
        self.transfers_paused = False
        """Set during a command or a cache clear, while the replicas may differ in state."""
        self._config = config
        self._owner = owner
        self._replicas: dict[int, ReplicaHandle] = {}
        self._requests: dict[int, _Request] = {}
        self._finished: dict[int, int] = {}  # the replica of each that awaits `ReplyEnded`
        self._interrupted: list[m.Interrupted] = []
        self._prefill_ids = itertools.count(-2, -1)  # -1 is the supervisor's

    def candidates(self, prefill: bool = False) -> list[Load]:
        """The replicas of one role that may take a request.

        A decode replica without weights rejects all requests, so it is only a last resort.
        """
        peers = [r for r in self._replicas.values() if (r.prefill, r.state) == (prefill, "serving")]
        usable = [r for r in peers if not r.lost_weights]
        return [r.load for r in (usable if usable or prefill else peers)]

    def num_running(self, index: int) -> int:
        """How many of this frontend's requests are on a replica."""
        replica = self._replicas.get(index)
        return replica.load.running - replica.external_requests if replica else 0

    def join(self, replica: ReplicaHandle) -> None:
        replica.load = self.router.join(replica.index, self.candidates(replica.prefill))
        replica.external_requests = 0
        self._replicas[replica.index] = replica

    def leave(self, index: int, crashed: bool) -> None:
        """Drop a replica. The owner learns of its requests at the next `report_interrupted`."""
        for request in [r for r in self._requests.values() if r.replica == index]:
            if request.parent:
                self._end_prefill(request.parent)
            else:
                self._remove(request)
                self._interrupted.append(m.Interrupted(request.submit.request_id, crashed))
        self.router.leave(index)
        del self._replicas[index]

    def report_interrupted(self) -> None:
        while self._interrupted:
            self._owner.send(self._interrupted.pop(0))

    def submit(self, submit: m.Submit) -> None:
        if submit.request_id not in self._requests and (candidates := self.candidates()):
            self._dispatch(submit, candidates)

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self._remove(request)

    def on_reply_ended(self, message: m.ReplyEnded) -> None:
        request = self._requests.get(message.request_id)
        index = request.replica if request else self._finished.pop(message.request_id, -1)
        if replica := self._replicas.get(index):
            replica.supervisor.send(message)

    def abort_all(self) -> None:
        self._interrupted.clear()
        for request in [r for r in self._requests.values() if not r.parent]:
            self._remove(request)

    def pause_transfers(self) -> None:
        self.transfers_paused = True
        for request in list(self._requests.values()):
            self._end_prefill(request)

    def on_message(self, index: int, message: m.Outputs | m.PagesMissing | m.ExternalLoad) -> None:
        if (replica := self._replicas.get(index)) is None:
            return
        match message:
            case m.Outputs(outputs):
                if for_owner := [output for output in outputs if self._track(replica, output)]:
                    self._owner.send(m.Outputs(for_owner))
            case m.PagesMissing(request_id, num_pages):
                request, source = self._requests.get(request_id), m.PageSource(request_id)
                if request and request.replica == index and not self.transfers_paused:
                    source = self._choose_source(request, num_pages)
                replica.supervisor.send(source)
            case m.ExternalLoad(running, fingerprints):
                replica.load.running += running - replica.external_requests
                replica.external_requests = running
                self.router.remember(index, fingerprints)

    def _dispatch(self, submit: m.Submit, candidates: list[Load]) -> _Request:
        num_tokens = len(submit.prompt) + len(submit.output)
        route = self.router.route(fingerprints_of(submit), num_tokens, candidates)
        request = self._requests[submit.request_id] = _Request(submit, route, num_tokens)
        self._replicas[request.replica].supervisor.send(submit)
        return request

    def _remove(self, request: _Request, finished: bool = False) -> None:
        self._end_prefill(request)
        del self._requests[request.submit.request_id]
        request.route.load.running -= 1
        if not finished:
            self._replicas[request.replica].supervisor.send(m.Abort(request.submit.request_id))

    def _track(self, replica: ReplicaHandle, output: Output) -> bool:
        """Update the request's state, and return whether the owner should get this output."""
        request = self._requests.get(output.request_id)
        if request is None or request.route.load is not replica.load:
            return False
        if output.cache_hit:
            request.route.correct(sum(output.cache_hit.tokens_by_tier.values()))
        if request.parent:
            self._end_prefill(request.parent, output)
            return False
        self._end_prefill(request)  # if one is still running, its pages did not get through
        request.has_output = True
        request.num_tokens += len(output.tokens)
        if output.finish_reason or output.error:
            self._remove(request, finished=True)
            if request.submit.core_request.offers_tools:
                self._finished[output.request_id] = replica.index
                if len(self._finished) > _MAX_FINISHED:
                    del self._finished[next(iter(self._finished))]
        return True

    def _choose_source(self, request: _Request, missing_pages: int) -> m.PageSource:
        request_id, route = request.submit.request_id, request.route
        missing = missing_pages * self._config.page_size
        cached = self._reusable_pages(request) * self._config.page_size - missing
        is_new = not (request.has_output or request.parent or request.prefill)
        is_large = missing >= cached or missing > _MAX_LOCAL_PREFILL
        can_offload = request.submit.core_request.cache_store and self.candidates(prefill=True)
        if is_new and is_large and can_offload:
            return m.PageSource(request_id, self._start_prefill(request, cached), computing=True)
        if self._config.disable_peer_fetch or route.peer not in self._replicas:
            return m.PageSource(request_id)
        return m.PageSource(request_id, route.peer if route.peer_cached > cached else None)

    def _reusable_pages(self, request: _Request) -> int:
        return (request.num_tokens - 1) // self._config.page_size

    def _start_prefill(self, request: _Request, cached: int) -> int:
        """Give the prompt to a prefill replica, and return its index. Its one token is dropped."""
        core_request = replace(
            request.submit.core_request,
            max_tokens=1,
            logits_params=None,
            prompt_logprobs=None,
            routed_experts=False,
            offers_tools=False,
            for_peer=True,
        )
        prompt = request.submit.prompt + request.submit.output
        submit = m.Submit(next(self._prefill_ids), prompt, core_request)
        prefill = request.prefill = self._dispatch(submit, self.candidates(prefill=True))
        prefill.parent = request
        # The router already credits the decode replica with the whole prompt, which it lacks. So
        # fetch from the request's own peer, or else only what the decode replica does have.
        _, _, peer, peer_cached = request.route
        if cached >= peer_cached or peer == prefill.replica:
            peer, peer_cached = request.replica, cached
        prefill.route = prefill.route._replace(peer=peer, peer_cached=peer_cached)
        return prefill.replica

    def _end_prefill(self, request: _Request, output: Output | None = None) -> None:
        """End the request's prefill, if any, and tell its replica that no more pages will come."""
        if (prefill := request.prefill) is None:
            return
        request.prefill, source = None, m.PageSource(request.submit.request_id)
        if output and output.cache_hit:
            reused = sum(output.cache_hit.tokens_by_tier.values()) // self._config.page_size
            source.replica, source.miss = prefill.replica, output.cache_hit.miss
            source.computed = self._reusable_pages(prefill) - reused
        self._remove(prefill, finished=output is not None)
        self._replicas[request.replica].supervisor.send(source)
