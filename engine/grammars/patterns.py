"""Regular expressions to EBNF.

xgrammar's own translation skips lookaheads, and matches a JSON string before it is unescaped.
This one starts from Python's parse, and writes only text that `re` would match.
"""

import bisect
import json
import re
import re._parser as sre  # type: ignore[import-not-found]
from collections.abc import Callable
from typing import Any

from engine.grammars.ebnf import (
    UNICODE,
    Ranges,
    either,
    literal,
    none_but,
    one_of,
    single,
    times,
    without,
)

_ESCAPED = '"\\\n\r\t\b\f'
UNESCAPED = without(UNICODE, [(0, 0x1F), *single('"\\')])
"""What a JSON string may hold as it is."""

_DIGIT = [(ord("0"), ord("9"))]
_WORD = [*_DIGIT, (ord("A"), ord("Z")), (ord("a"), ord("z")), *single("_")]
_SPACE = single(" \t\n\r\f\v")
_BEYOND_ASCII = [(0x80, 0x10FFFF)]
_RARE_SPACE = [(0x1C, 0x1F), (0x2000, 0x200A), *single("\x85\xa0\u1680\u2028\u2029\u202f\u205f")]
# Dialects disagree about \d, \w and \s. Each has what all include, and what any might.
_CATEGORIES = {
    "DIGIT": (_DIGIT, _DIGIT + _BEYOND_ASCII),
    "WORD": (_WORD, _WORD + _BEYOND_ASCII),
    "SPACE": (_SPACE, _SPACE + _RARE_SPACE + single("\u3000\ufeff")),
}
_UNROLLED = 8
_CLASSES = (sre.ANY, sre.IN, sre.LITERAL, sre.NOT_LITERAL)
_REPEATS = (sre.MAX_REPEAT, sre.MIN_REPEAT)
_STARTS = [(sre.AT, sre.AT_BEGINNING), (sre.AT, sre.AT_BEGINNING_STRING)]
_ENDS = [(sre.AT, sre.AT_END), (sre.AT, sre.AT_END_STRING)]
_UNSUPPORTED = {
    sre.ASSERT: "a lookahead or lookbehind",
    sre.ASSERT_NOT: "a lookahead or lookbehind",
    sre.AT: "a word boundary or an anchor in the middle",
    sre.GROUPREF: "a backreference",
    sre.SUBPATTERN: "a flag",
}


class BadPattern(ValueError):
    """Why a pattern cannot be enforced."""


def plain_text(pattern: str) -> str:
    """An expression for the texts that match the whole of `pattern`."""
    return _Writer(one_of).sequence(_parse(pattern), True, True)


def json_text(pattern: str, shortest: int = 0, longest: int | None = None) -> str:
    """An expression for the insides of JSON strings that match `pattern` and have such a length."""
    tree = _parse(pattern)
    if len(tree) and (tree[0] in _STARTS) != (tree[-1] in _ENDS):  # it tests one end only
        tree.insert(len(tree) if tree[0] in _STARTS else 0, _parse(".*")[0])

    # No grammar counts across repeats, so each is narrowed until their sum must fit.
    floor = bisect.bisect_left(range(shortest), shortest, key=lambda n: _width(tree, n, None)[0])
    cap = None
    if longest is not None and _width(tree, floor, None)[1] > longest:
        caps = range(1, longest + 1)
        cap = bisect.bisect_right(caps, longest, key=lambda n: _width(tree, floor, n)[1])
    least, most = _width(tree, floor, cap)
    if least < shortest or (longest is not None and most > longest):
        raise BadPattern("it cannot be combined with this minLength or maxLength")
    return _Writer(_json_character, floor, cap).sequence(tree, True, True)


def _json_character(ranges: Ranges) -> str:
    """One of these characters, as a JSON string spells it."""
    raw = _unescaped(ranges)
    options = [one_of(raw)] if raw else []
    if letters := [json.dumps(c)[2] for c in _ESCAPED if not without(single(c), ranges)]:
        options.append(literal("\\") + " " + one_of(single(letters)))
    return either(options or [literal(f"\\u{ranges[0][0]:04x}")])


def _unescaped(ranges: Ranges) -> Ranges:
    return without(ranges, without(UNICODE, UNESCAPED))


class _Writer:
    def __init__(
        self, spell: Callable[[Ranges], str], floor: int = 0, cap: int | None = None
    ) -> None:
        self._spell = spell
        self._floor = floor
        self._cap = cap

    def sequence(self, tree: Any, at_start: bool, at_end: bool) -> str:
        parts = [
            self._item(item, at_start and index == 0, at_end and index == len(tree) - 1)
            for index, item in enumerate(tree)
        ]
        return " ".join(parts) or '""'

    def _item(self, item: Any, at_start: bool, at_end: bool) -> str:
        kind, value = item
        if (at_start and item in _STARTS) or (at_end and item in _ENDS):
            return '""'
        if kind is sre.BRANCH:
            return either(self.sequence(option, at_start, at_end) for option in value[1])
        if kind is sre.SUBPATTERN and value[1:3] == (0, 0):
            return self.sequence(value[3], at_start, at_end)
        if kind in _REPEATS:
            return self._repeat(value[2], *_narrowed(value, self._floor, self._cap))
        return self._spell(_characters(kind, value))

    def _repeat(self, tree: Any, least: int, most: int | None) -> str:
        """Counting anything but a plain class is slow, so what is counted has no escapes."""
        counted = body = f"({self.sequence(tree, False, False)})"
        if len(tree) == 1 and tree[0][0] in _CLASSES:
            ranges = _characters(*tree[0])
            if raw := _unescaped(ranges) if self._spell is _json_character else ranges:
                counted = none_but(raw)
        if most is None and least <= _UNROLLED:
            return f"{counted} " * least + f"{body}*"
        return '""' if most == 0 else counted + times(least, most)


def _parse(pattern: str) -> Any:
    try:
        tree = sre.parse(pattern)
    except (re.error, OverflowError) as error:
        raise BadPattern(str(error)) from None
    if tree.state.flags & ~(re.UNICODE | re.ASCII):
        raise BadPattern("a flag is not supported")
    return tree


def _characters(kind: Any, value: Any) -> Ranges:
    if kind not in _CLASSES:
        raise BadPattern(f"{_UNSUPPORTED.get(kind, str(kind).lower())} is not supported")
    if kind is sre.ANY:
        return without(UNICODE, single("\n\r"))
    if kind is sre.NOT_LITERAL:
        return without(UNICODE, [(value, value)])
    members = value if kind is sre.IN else [(kind, value)]
    negated = members[0][0] is sre.NEGATE
    listed = [span for sort, member in members[negated:] for span in _member(sort, member, negated)]
    rest = without(UNICODE, listed)
    if ranges := rest if negated else without(UNICODE, rest):
        return ranges
    raise BadPattern("one of its classes matches no character")


def _member(kind: Any, value: Any, generous: bool) -> Ranges:
    if kind is not sre.CATEGORY:
        return [value if kind is sre.RANGE else (value, value)]
    *modifiers, name = str(value).split("_")
    if "NOT" in modifiers:
        return without(UNICODE, _CATEGORIES[name][not generous])
    return _CATEGORIES[name][generous]


def _narrowed(repeat: Any, floor: int, cap: int | None) -> tuple[int, int | None]:
    least, most, _ = repeat
    least = max(least, min(floor, most))
    if cap is not None:
        most = min(most, max(cap, least))
    return least, None if most == sre.MAXREPEAT else most


def _width(tree: Any, floor: int, cap: int | None) -> tuple[int, int]:
    """The shortest and the longest match, with every repeat narrowed."""
    shortest = longest = 0
    for kind, value in tree:
        if kind is sre.BRANCH:
            lows, highs = zip(*(_width(option, floor, cap) for option in value[1]), strict=True)
            low, high = min(lows), max(highs)
        elif kind is sre.SUBPATTERN:
            low, high = _width(value[3], floor, cap)
        elif kind in _REPEATS:
            least, most = _narrowed(value, floor, cap)
            low, high = _width(value[2], floor, cap)
            low, high = low * least, high * (sre.MAXREPEAT if most is None else most)
        else:
            low = high = int(kind is not sre.AT)
        shortest, longest = shortest + low, longest + high
    return shortest, longest
