"""Ending a stream of text at a stop string, without ever showing part of one."""

from collections.abc import Sequence

# Decoded text has no surrogates, so one can stand for a token that is matched but never shown.
_PLACEHOLDERS = range(0xD800, 0xE000)


class StopFilter:
    """Finds stop strings in a stream. The one that ends first wins, however the text is chunked."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self.stopped_at: str | None = None
        self._stops = stops
        self._forms = {stop: stop for stop in stops}
        self._placeholders: dict[str, str] = {}
        self._include_stop = include_stop
        self._held = ""

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop."""
        if not self._stops:
            return text
        text = self._held + text
        found = [(at + len(form), at) for form in self._forms if (at := text.find(form)) >= 0]
        if found:
            end, start = min(found)
            self.stopped_at, self._held = self._forms[text[start:end]], ""
            return self._shown(text[: end if self._include_stop else start])
        safe = min((_start_of_partial(text, form) for form in self._forms), default=len(text))
        self._held = text[safe:]
        return self._shown(text[:safe])

    def placeholder(self, special: str) -> str:
        """The text to push for a hidden special token: nothing, unless a stop string has it."""
        known = self._placeholders
        is_new = special not in known and len(known) < len(_PLACEHOLDERS)
        if is_new and any(special in stop for stop in self._stops):
            known[special] = chr(_PLACEHOLDERS[len(known)])
            self._forms = {form: stop for stop in self._stops for form in (stop, self._hide(stop))}
        return known.get(special, "")

    def flush(self) -> str:
        text, self._held = self._held, ""
        return self._shown(text)

    def _hide(self, stop: str) -> str:
        for special, placeholder in self._placeholders.items():
            stop = stop.replace(special, placeholder)
        return stop

    def _shown(self, text: str) -> str:
        for placeholder in self._placeholders.values():
            text = text.replace(placeholder, "")
        return text


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
