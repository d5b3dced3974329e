"""Multiplexing several frontends onto one core, for `replica_group`. No I/O."""

from collections import defaultdict
from typing import Any

from engine.ipc.mailbox import Address
from engine.protocol import messages as m
from engine.protocol.core_output import Output
from engine.replicas.fingerprints import fingerprints_of

MAX_CLIENTS = 1 << 16

# Frontends that share a core may differ in these. `_mismatch` checks the cache size itself.
_FRONTEND_SETTINGS = {
    "tokenizer",
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "allowed_media_domains",
}
_FRONTEND_SETTINGS |= {"max_queued", "max_queued_tokens", "step_timeout", "device_cache_tokens"}
_FRONTEND_SETTINGS |= {"dp", "prefill_replicas", "routing"}


class SharedCore:
    """The core sees each request id as `request_id * MAX_CLIENTS + client_id`."""

    core: Address[Any]

    def __init__(self) -> None:
        self.closed = False
        self.frontends: dict[int, Address[Any]] = {}
        self._requests: dict[int, set[int]] = {}
        self._first_start: m.StartCore | None = None
        self._starting: dict[int, m.StartCore] = {}
        self._loaded: m.Ready | m.Failed | None = None

    def join(self, client_id: int, frontend: Address[Any]) -> None:
        self.frontends[client_id] = frontend

    def leave(self, client_id: int) -> None:
        self.frontends.pop(client_id, None)
        self._starting.pop(client_id, None)
        for request_id in self._requests.pop(client_id, ()):
            self.core.send(m.Abort(request_id))
            self.core.send(m.PageSource(request_id))
        self._send_load_to_others(client_id)

    def on_message(self, client_id: int, message: Any) -> None:
        """Handle a message from a frontend."""
        match message:
            case m.StartCore():
                self._starting[client_id] = message
                if self._first_start is None:
                    self._first_start = message
                    self.core.send(message)
                self._answer_starts()
            case m.ReplicasChanged():
                for other in self._requests.keys() - {client_id}:
                    self.frontends[other].send(message)
            case _ if client_id in self._requests:
                message.request_id = message.request_id * MAX_CLIENTS + client_id
                self.core.send(message)
                if isinstance(message, m.Submit):
                    self._requests[client_id].add(message.request_id)
                    self._send_load_to_others(client_id, message)
                elif isinstance(message, m.Abort):
                    self._end(message.request_id)

    def send(self, message: Any) -> None:
        """Handle a message from the core."""
        match message:
            case m.Outputs(outputs):
                self._split_outputs(outputs)
            case m.Ready() | m.Failed():
                self._loaded = message
                self._answer_starts()
            case m.Closed():
                self.closed = True
                for frontend in self.frontends.values():
                    frontend.send(message)
            case m.PagesMissing(request_id) if request_id % MAX_CLIENTS not in self._requests:
                self.core.send(m.PageSource(request_id))
            case _:
                message.request_id, client_id = divmod(message.request_id, MAX_CLIENTS)
                if client_id in self._requests:
                    self.frontends[client_id].send(message)

    def _split_outputs(self, outputs: list[Output]) -> None:
        by_client = defaultdict(list)
        for output in outputs:
            if output.finish_reason or output.error:
                self._end(output.request_id)
            output.request_id, client_id = divmod(output.request_id, MAX_CLIENTS)
            by_client[client_id].append(output)
        for client_id in by_client.keys() & self._requests.keys():
            self.frontends[client_id].send(m.Outputs(by_client[client_id]))

    def _end(self, request_id: int) -> None:
        self._requests.get(client_id := request_id % MAX_CLIENTS, set()).discard(request_id)
        self._send_load_to_others(client_id)

    def _send_load_to_others(self, client_id: int, submit: m.Submit | None = None) -> None:
        if others := self._requests.keys() - {client_id}:
            fingerprints = fingerprints_of(submit) if submit else []
            running = sum(map(len, self._requests.values()))
            for other in others:
                load = m.ExternalLoad(running - len(self._requests[other]), fingerprints)
                self.frontends[other].send(load)

    def _answer_starts(self) -> None:
        """Once the core has loaded, answer each frontend that has sent `StartCore`."""
        while self._starting and self._first_start and (loaded := self._loaded):
            client_id, start = self._starting.popitem()
            if isinstance(loaded, m.Ready):
                if mismatch := _mismatch(start, self._first_start, loaded):
                    loaded = m.Failed(f"the replica group has another {mismatch}")
                else:
                    self._requests[client_id] = set()
            self.frontends[client_id].send(loaded)


def _mismatch(start: m.StartCore, first: m.StartCore, ready: m.Ready) -> str | None:
    """The first setting in which the running core differs from what `start` asks for."""
    ours, theirs = start.config.shown(), first.config.shown()
    for name, value in ours.items():
        if name not in _FRONTEND_SETTINGS and value != theirs[name]:
            return f"{name}: {theirs[name]!r}"
    on_each = ready.device_cache_tokens // start.config.cp
    if (start.config.device_cache_tokens or 0) > on_each:
        return f"device_cache_tokens: {on_each}"
    return None if start is first or start.root in (None, ready.root) else "version of the model"
