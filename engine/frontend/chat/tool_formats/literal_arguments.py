"""Reading and writing arguments in Python's notation or Gemma's, which clients get as JSON."""

import json
import string
from collections.abc import Mapping
from typing import Any

from engine.frontend.chat.cursor import Cursor, Reading, Sink
from engine.frontend.chat.json_values import as_text
from engine.structured_output.literal_rules import BARE_KEY, GEMMA_QUOTE
from engine.structured_output.xml_rules import JSON_WORDS

_SPACE = " \t\r\n"
_OF_A_SCALAR = string.ascii_letters + string.digits + "+-."
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def write_gemma(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = (key if BARE_KEY.fullmatch(key) else write_gemma(key) for key in value)
        members = zip(keys, map(write_gemma, value.values()), strict=True)
        return "{" + ",".join(map(":".join, members)) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(write_gemma, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else as_text(value)


def write_keywords(arguments: Mapping[str, Any]) -> str:
    keys = (key if BARE_KEY.fullmatch(key) else _python(key) for key in arguments)
    members = zip(keys, map(_python, arguments.values()), strict=True)
    return f"({', '.join(map('='.join, members))})"


def read_literal_arguments(cursor: Cursor, is_python: bool, sink: Sink) -> Reading[bool]:
    """Write the arguments to `sink` as JSON. False if the reply ends before they do."""
    quotes = ['"', "'"] if is_python else [GEMMA_QUOTE]
    if not (opener := (yield from cursor.take(["(" if is_python else "{"]))):
        cursor.take_partial([""])
        return False
    sink("{")
    closers, comma = [_CLOSERS[opener]], ""  # a stack, since a model may nest to any depth
    while closers:
        yield from cursor.skip(_SPACE + ",")
        if (yield from cursor.take(closers[-1:])):
            sink("]" if closers.pop() == "]" else "}")
            comma = ", "
            continue
        sink(comma)
        comma = ", "
        assign = "=" if closers[-1] == ")" else ":"
        if closers[-1] != "]" and not (yield from _read_key(cursor, quotes, assign, sink)):
            return False
        yield from cursor.skip(_SPACE)
        start = yield from cursor.take(["{", "[", *quotes])
        if start in ("{", "["):
            sink(start)
            closers.append(_CLOSERS[start])
            comma = ""
        elif start:
            if not (yield from _read_string(cursor, start, sink)):
                return False
        elif word := (yield from cursor.skip(_OF_A_SCALAR)):
            sink(JSON_WORDS.get(word, word))
        else:
            cursor.take_partial(quotes)
            return False
    return True


def _read_key(cursor: Cursor, quotes: list[str], assign: str, sink: Sink) -> Reading[bool]:
    letters: list[str] = []
    quote = yield from cursor.take(quotes)
    if quote and not (yield from _read_string(cursor, quote, sink)):
        return False
    if not (yield from cursor.until([assign], letters.append)):
        return False
    sink(": " if quote else f"{_quoted(''.join(letters))}: ")
    return True


def _read_string(cursor: Cursor, quote: str, sink: Sink) -> Reading[bool]:
    """Stream a string whose opening quote has been read."""
    stops = [quote] if quote == GEMMA_QUOTE else [quote, "\\"]
    sink('"')
    while (stop := (yield from cursor.until(stops, lambda t: sink(_quoted(t)[1:-1])))) == "\\":
        escaped = yield from cursor.character()
        sink(escaped if escaped in ("'", "") else "\\" + escaped)
    sink('"' if stop else "")
    return bool(stop)


def _python(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_python(k)}: {_python(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_python, value))}]"
    return _quoted(value) if isinstance(value, str) else repr(value)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
