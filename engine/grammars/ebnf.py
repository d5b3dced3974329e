"""Writing xgrammar's EBNF."""

from collections import defaultdict
from collections.abc import Iterable

Ranges = list[tuple[int, int]]
"""A set of characters, as inclusive ranges of code points."""

UNICODE: Ranges = [(0, 0xD7FF), (0xE000, 0x10FFFF)]


def without(ranges: Ranges, holes: Ranges) -> Ranges:
    for first, last in holes:
        pieces = [((low, min(high, first - 1)), (max(low, last + 1), high)) for low, high in ranges]
        ranges = [(low, high) for pair in pieces for low, high in pair if low <= high]
    return ranges


def single(characters: Iterable[str]) -> Ranges:
    return [(ord(character), ord(character)) for character in characters]


def one_of(ranges: Ranges) -> str:
    return f"[{_spans(ranges)}]"


def none_but(ranges: Ranges) -> str:
    """Equal to `one_of`, but xgrammar often counts a negated class with far fewer masks."""
    return f"[^{_spans(without([(0, 0x10FFFF)], ranges))}]"


def literal(text: str) -> str:
    return '"' + "".join(_escape(ord(character)) for character in text) + '"'


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


def times(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _spans(ranges: Ranges) -> str:
    return "".join(f"{_escape(low)}-{_escape(high)}" for low, high in ranges)


def _escape(code: int) -> str:
    if code < 0x80 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


class Rules:
    """A grammar in the making. Whatever could never be finished is left out of its text."""

    def __init__(self) -> None:
        self._options: dict[str, list[tuple[str, ...]]] = {}

    def new(self) -> str:
        name = f"r{len(self._options)}"
        self._options[name] = []
        return name

    def add(self, rule: str, *symbols: str) -> None:
        """One more option. A symbol that names a rule holds nothing else but its `times`."""
        self._options[rule].append(symbols)

    def text(self, root: str) -> str | None:
        """None if nothing matches `root`."""
        live = self._live_options()
        if root not in live:
            return None
        lines = (f"{rule} ::= {' | '.join(options)}" for rule, options in live.items())
        return "\n".join([f"root ::= {root}", *lines, ""])

    def _live_options(self) -> dict[str, list[str]]:
        """An option is live once every rule that it names has a live option."""
        options = [(rule, symbols) for rule, own in self._options.items() for symbols in own]
        missing = [
            {symbol.partition("{")[0] for symbol in symbols} & self._options.keys()
            for _, symbols in options
        ]
        users = defaultdict(list)
        for index, names in enumerate(missing):
            for name in names:
                users[name].append(index)
        live = defaultdict(list)
        ready = [index for index, names in enumerate(missing) if not names]
        for index in ready:
            rule, symbols = options[index]
            live[rule].append(" ".join(symbols))
            for user in users.pop(rule, ()):
                missing[user].remove(rule)
                if not missing[user]:
                    ready.append(user)
        return live
