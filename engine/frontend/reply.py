"""Where a request's outputs go: through its output processor, to the caller that waits for them."""

import logging
from typing import Protocol

from msgspec.structs import replace

from engine.errors import EngineError
from engine.frontend.output_processor import OutputProcessor
from engine.frontend.tracing import RequestTrace
from engine.ipc.mailbox import Address
from engine.protocol import messages as m
from engine.protocol.core_output import Output
from engine.protocol.results import Delta

log = logging.getLogger("kvtier")


class Reply(Protocol):
    """The tokenizer actor calls these in turn. `end` always comes, and once."""

    def start(self, version: str) -> None:
        """The request is bound to this version of the weights."""

    def deliver(self, output: Output) -> None: ...

    def end(self, error: EngineError | None = None) -> None: ...


class LocalReply:
    """For a caller in this process. It has the actor abort a request that ends at a stop string."""

    def __init__(
        self,
        submit: m.Submit,
        processor: OutputProcessor,
        caller: Address[Delta | EngineError],
        actor: Address[m.Abort | m.ReplyEnded],
        trace: RequestTrace | None,
    ) -> None:
        self._request_id, self._offers_tools = submit.request_id, submit.core_request.offers_tools
        self._processor, self._caller, self._actor, self._trace = processor, caller, actor, trace
        self._finished = False

    def start(self, version: str) -> None:
        self._processor.version = version

    def deliver(self, output: Output) -> None:
        if self._offers_tools:  # a call's id depends on the tokens that have come when it is made
            for piece in _token_by_token(output):
                self._advance(piece)
        else:
            self._advance(output)

    def end(self, error: EngineError | None = None) -> None:
        if self._trace:
            self._trace.end(failed=bool(error) and not self._finished)
        if error and not self._finished:
            self._caller.send(error)

    def _advance(self, output: Output) -> None:
        if self._finished:  # here, while the core was a step ahead
            return
        if self._trace:
            self._trace.on_output(output)
        try:
            delta = self._processor.advance(output)
        except Exception:  # one task serves every request, and must outlive any one of them
            log.exception("A reply could not be decoded")
            self._caller.send(EngineError("the reply could not be decoded"))
            self._finish()
            return
        self._caller.send(delta)
        if delta.finish_reason:
            if self._offers_tools:
                called_tool = delta.finish_reason == "tool_calls"
                self._actor.send(m.ReplyEnded(self._request_id, called_tool))
            self._finish()

    def _finish(self) -> None:
        self._finished = True
        self._actor.send(m.Abort(self._request_id))


def _token_by_token(output: Output) -> list[Output]:
    if len(output.tokens) <= 1:
        return [output]
    first, *others = output.tokens
    pieces = [replace(output, tokens=[first], finish_reason=None)]
    pieces += [Output(output.request_id, [token]) for token in others]
    pieces[-1].finish_reason = output.finish_reason
    return pieces
