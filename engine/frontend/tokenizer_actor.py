"""The actor between callers and the core: admission, detokenizing, and replay after a crash."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from engine.config import EngineConfig
from engine.core.client import CoreClient
from engine.errors import EngineError, Overloaded, Unavailable
from engine.frontend.pacing import Pacer, with_outputs_joined
from engine.frontend.reply import Reply
from engine.ipc.mailbox import Address, Mailbox
from engine.protocol import messages as m
from engine.protocol.core_output import CacheHit, Output
from engine.protocol.latency import Latencies
from engine.protocol.stats import RecentRequest

_MAX_CRASHES = 2  # a request that was running in this many crashes may be their cause
_RECENT_REQUESTS = 10
_RESTARTING = "the engine's core is restarting"


@dataclass(slots=True)
class RequestState:
    """A caller's request, with all that another core needs to continue it."""

    message: m.Submit
    reply: Reply
    output: list[int] = field(default_factory=list)
    started: bool = False
    """It is bound to a version of the weights, and belongs in the core."""
    crashes: int = 0
    last_output_time: float = field(default_factory=time.monotonic)


class PendingQuery(NamedTuple):
    message: m.Query | m.Pause
    caller: Address[m.Query | m.Pause | EngineError]


FromCallers = RequestState | PendingQuery | m.Abort | m.ReplyEnded | m.Resume
ToTokenizer = FromCallers | m.ToFrontend | m.Interrupted | m.Closed


class TokenizerActor:
    """While the core restarts, requests wait here. If the restart fails, they are rejected."""

    def __init__(self, config: EngineConfig, core: CoreClient) -> None:
        self.latencies = Latencies()
        self.recent_requests = deque[RecentRequest](maxlen=_RECENT_REQUESTS)
        self.lost_weights = False
        self._config = config
        self._core = core
        self._pacer = Pacer()
        self._requests: dict[int, RequestState] = {}
        self._query_callers: dict[int, Address[m.Query | EngineError]] = {}
        self._queued_tokens = 0  # in the prompts of requests that have no output yet
        self._restarting = False
        self._failure: str | None = None
        self._serving: m.Resume | None = m.Resume("", "")  # None while paused
        self._pauses: list[PendingQuery] = []

    def max_requests(self) -> int:
        return self._core.max_num_seqs + self._config.max_queued

    async def run(self, inbox: Mailbox[ToTokenizer]) -> None:
        while True:
            for message in with_outputs_joined(await self._pacer.receive(inbox)):
                self._handle(message)
            while self._pauses and not any(r.started for r in self._requests.values()):
                pause, caller = self._pauses.pop()
                caller.send(pause)

    def _handle(self, message: ToTokenizer) -> None:
        match message:
            case m.Outputs(outputs):
                now = time.monotonic()
                for output in outputs:
                    self._deliver(output, now)
            case RequestState():
                self._admit(message)
            case m.Abort(request_id):
                self._abort(request_id)
            case m.ReplyEnded():
                self._core.send(message)
            case PendingQuery(m.Pause()):
                self._serving = None
                self._pauses.append(message)
            case PendingQuery(_, caller) if self._restarting or self._failure:
                caller.send(Unavailable(self._failure or _RESTARTING))
            case PendingQuery(query, caller) if isinstance(query, m.Query):
                self._query_callers[query.request_id] = caller
                self._core.send(query)
            case m.GetStats() | m.ClearCache() | m.Profile() | m.Command():
                if isinstance(message, m.Command) and message.worker_state:
                    self.lost_weights = message.worker_state.weights == ""
                if waiting := self._query_callers.pop(message.request_id, None):
                    waiting.send(message)
            case m.Resume():
                self._serving = message
                for request in [r for r in self._requests.values() if not r.started]:
                    self._start(request)
            case m.Interrupted(request_id, crashed) if request_id in self._requests:
                self._replay(self._requests[request_id], crashed)
            case m.Closed() | m.Ready():
                self._on_restart(message)
            case m.Failed(reason):
                self._failure = reason
                self._fail_queries(reason)
                for request_id in list(self._requests):
                    self._fail(request_id, Unavailable(reason))

    def _admit(self, request: RequestState) -> None:
        tokens = self._queued_tokens + len(request.message.prompt)
        if self._failure:
            request.reply.end(Unavailable(self._failure))
        elif len(self._requests) >= self.max_requests():
            request.reply.end(Overloaded("too many requests are queued: try again shortly"))
        elif self._queued_tokens and tokens > self._config.max_queued_tokens:
            request.reply.end(Overloaded("too many tokens are queued: try again shortly"))
        else:
            self._requests[request.message.request_id], self._queued_tokens = request, tokens
            self._start(request)

    def _start(self, request: RequestState) -> None:
        if not (serving := self._serving):
            return
        if serving.refusal:
            self._fail(request.message.request_id, Unavailable(serving.refusal))
            return
        request.started = True
        request.message.core_request.weights = serving.weights
        request.reply.start(serving.version)
        if not self._restarting:
            self._core.send(request.message)

    def _deliver(self, output: Output, now: float) -> None:
        request = self._requests.get(request_id := output.request_id)
        if request is None:  # it ended here while the core was a step ahead
            return
        if output.error:
            kind = Unavailable if output.unavailable else EngineError
            self._fail(request_id, kind(output.error))
            return
        if is_first := not request.output:
            self._queued_tokens -= len(request.message.prompt)
            if output.cache_hit and request.message.core_request.cache_salt is None:  # or private
                self._note_recent(request, output.cache_hit, now)
        self.latencies.observe(now - request.last_output_time, len(output.tokens), is_first)
        request.last_output_time = now
        request.output += [token.token_id for token in output.tokens]
        request.reply.deliver(output)
        if output.finish_reason:
            self._remove(request_id)

    def _note_recent(self, request: RequestState, hit: CacheHit, now: float) -> None:
        prompt, waited = len(request.message.prompt), now - request.last_output_time
        self.recent_requests.append(
            RecentRequest(time.time(), prompt, hit.tokens_by_tier, hit.miss, hit.miss_token, waited)
        )

    def _on_restart(self, message: m.Closed | m.Ready) -> None:
        self._restarting = isinstance(message, m.Closed)
        if isinstance(message, m.Ready):
            self._failure, self.lost_weights = None, not message.weights
        else:
            self._fail_queries(_RESTARTING)
        for request in [r for r in self._requests.values() if r.started]:
            self._replay(request, crashed=self._restarting)

    def _replay(self, request: RequestState, crashed: bool) -> None:
        """Resubmit a request that its core has lost, with its output so far, if a core is up."""
        request.crashes += crashed
        if request.crashes == _MAX_CRASHES:
            error = Unavailable("the engine's core stopped twice during this request")
            self._fail(request.message.request_id, error)
        elif not self._restarting:
            self._core.send(replace(request.message, output=request.output.copy()))

    def _abort(self, request_id: int) -> None:
        self._query_callers.pop(request_id, None)
        was_started = request_id in self._requests and self._remove(request_id).started
        if was_started and not self._restarting:
            self._core.send(m.Abort(request_id))

    def _fail(self, request_id: int, error: EngineError) -> None:
        self._remove(request_id, error)

    def _remove(self, request_id: int, error: EngineError | None = None) -> RequestState:
        request = self._requests.pop(request_id)
        request.reply.end(error)
        if not request.output:
            self._queued_tokens -= len(request.message.prompt)
        return request

    def _fail_queries(self, reason: str) -> None:
        while self._query_callers:
            self._query_callers.popitem()[1].send(Unavailable(reason))
