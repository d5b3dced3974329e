"""Ending a stream of text at a stop string, without ever showing part of one."""

from collections.abc import Sequence


class StopFilter:
    """The stop that ends first wins, so the result does not depend on how the text was cut."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self.stopped_at: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop."""
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped_at, self._held = text[start:end], ""
            return text[: end if self._include_stop else start]
        safe = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
