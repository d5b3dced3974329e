"""The tokenizer's actor: it stands between callers and the core."""

from engine import messages as m
from engine.actors.mailbox import Address, Mailbox
from engine.errors import EngineError, Overloaded, Unavailable
from engine.results import Delta
from engine.text.reply import Reply


class TokenizerActor:
    def __init__(self, core: Address[m.ToCore], max_requests: int) -> None:
        self.alive = True
        self._core = core
        self._max_requests = max_requests
        self._replies: dict[int, Reply] = {}
        self._callers: dict[int, Address[Delta | m.Question | EngineError]] = {}

    async def run(self, inbox: Mailbox[m.ToTokenizer]) -> None:
        while True:
            for message in await inbox.receive():
                match message:
                    case m.Outputs(outputs):
                        for output in outputs:
                            self._deliver(output)
                    case m.Call(request, caller, reply):
                        self._open(request, caller, reply)
                    case m.Abort(request) if request in self._callers:
                        self._close(request)
                        self._core.send(message)
                    case m.GetStats(request) | m.Clear(request) if request in self._callers:
                        self._close(request).send(message)
                    case m.Closed():
                        self.alive = False
                        for request in list(self._callers):
                            self._close(request).send(_stopped())

    def _open(self, request: m.Submit | m.Question, caller: Address, reply: Reply) -> None:
        if not self.alive:
            return caller.send(_stopped())
        if isinstance(request, m.Submit):
            if len(self._replies) >= self._max_requests:
                return caller.send(Overloaded("the queue is full: try again shortly"))
            self._replies[request.request] = reply
        self._callers[request.request] = caller
        return self._core.send(request)

    def _deliver(self, output: m.Output) -> None:
        if output.request not in self._replies:  # it ended here while the core was a step ahead
            return
        if output.error:
            self._close(output.request).send(EngineError(output.error))
            return
        delta = self._replies[output.request].advance(output)
        self._callers[output.request].send(delta)
        if delta.finish_reason:
            self._close(output.request)
            if not output.finish:
                self._core.send(m.Abort(output.request))

    def _close(self, request: int) -> Address[Delta | m.Question | EngineError]:
        self._replies.pop(request, None)
        return self._callers.pop(request)


def _stopped() -> EngineError:
    return Unavailable("the engine's core has stopped")
