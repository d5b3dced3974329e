"""Sending several tokens of a reply at once, when steps come faster than is worth reporting."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from engine.ipc.mailbox import Mailbox
from engine.protocol import messages as m
from engine.protocol.core_output import Output

M = TypeVar("M")

_BUSY_TOKENS_PER_SECOND = 10_000
_EVENTS_PER_SECOND = 4000
_MIN_WAIT, _MAX_WAIT = 0.001, 0.04


class Pacer:
    """Writing an event costs many times what a token does, and more workers would only write more.

    So a server that is very busy gathers each stream's tokens for a moment.
    """

    def __init__(self) -> None:
        self._delivered_at, self._is_busy = 0.0, False

    async def receive(self, inbox: Mailbox[M]) -> list[M]:
        """The next messages, with those that come while they may wait."""
        messages = latest = await inbox.receive()
        while latest and (wait := self.wait(latest, time.monotonic())):
            latest = await inbox.receive_within(wait)
            messages += latest
        self.on_delivery(messages, time.monotonic())
        return messages

    def wait(self, messages: Sequence[object], now: float) -> float:
        """The seconds to hold these messages for. Only the later tokens of replies can wait."""
        steps = _steps(messages)
        if not self._is_busy or len(steps) < len(messages):
            return 0
        wait = self._delivered_at + min(len(steps[-1]) / _EVENTS_PER_SECOND, _MAX_WAIT) - now
        if wait < _MIN_WAIT or any(output.cache_hit for step in steps for output in step):
            return 0
        return wait

    def on_delivery(self, messages: Sequence[object], now: float) -> None:
        if tokens := sum(map(len, _steps(messages))):
            self._is_busy = tokens > _BUSY_TOKENS_PER_SECOND * (now - self._delivered_at)
            self._delivered_at = now


def _steps(messages: Sequence[object]) -> list[list[Output]]:
    return [message.outputs for message in messages if isinstance(message, m.Outputs)]


def with_outputs_joined(messages: list[M]) -> Iterator[M | m.Outputs]:
    """A process that has fallen some steps behind catches up with one output for each request."""
    joined, latest = list[Output](), dict[int, Output]()
    for message in messages:
        if not isinstance(message, m.Outputs):
            if joined:
                yield m.Outputs(joined)
                joined, latest = [], {}
            yield message
            continue
        for output in message.outputs:
            earlier = latest.get(output.request_id)
            if earlier is None or output.error or output.extra or earlier.extra or earlier.error:
                joined.append(output)
                latest[output.request_id] = output
            else:
                earlier.tokens += output.tokens
                earlier.finish_reason = output.finish_reason
    if joined:
        yield m.Outputs(joined)
