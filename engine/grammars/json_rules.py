"""A JSON schema as EBNF. Everything that the grammar matches is valid under the schema.

xgrammar's own translation drops what it cannot enforce, mostly in silence. This one refuses.
It writes only some valid texts: properties come in the order declared, for instance.
"""

import json
from collections.abc import Iterable
from typing import Any

from engine.grammars import formats, patterns
from engine.grammars.ebnf import Rules, either, literal, one_of, single, times, without
from engine.grammars.numbers import number_rule
from engine.grammars.schemas import TYPES, Document, Node, Shape, unsupported
from engine.grammars.spec import refusal

MAX_WHITESPACE = 8

_SPACE = f"[ \\n\\t]{times(0, MAX_WHITESPACE)}"
_QUOTE = literal('"')
_RAW = one_of(patterns.UNESCAPED)
_HEX = "[0-9a-fA-F]"
_ESCAPE = (  # a surrogate comes only in a pair, so that each of these is one character
    rf'"\\" (["\\/bfnrt] | "u" ([0-9a-ce-fA-CE-F] {_HEX} | [dD] [0-7]'
    rf' | [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F]) {_HEX} {_HEX})'
)
_STRINGS = Node("(a key)", {"type": "string"})
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The pattern that some releases of pydantic give a Decimal opens
# with a lookahead that only asks for a digit.
_PYDANTIC_DECIMAL = {r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"[+-]?(\d+\.?\d*|\.\d+)"}


def schema_grammar(schema: Any) -> str:
    document = Document(schema)
    writer = _Writer(document)
    root = writer.value([document.root])
    writer.finish()
    if (text := writer.rules.text(root)) is None:
        raise refusal("no JSON value satisfies the schema")
    return text


class _Writer:
    def __init__(self, document: Document) -> None:
        self.rules = Rules()
        self._document = document
        self._named: dict[Any, str] = {}
        self._unwritten: list[tuple[str, Shape]] = []
        self._string_end = self.rules.new()
        self.rules.add(self._string_end, _QUOTE)
        self.rules.add(self._string_end, _RAW, self._string_end)
        self.rules.add(self._string_end, _ESCAPE, self._string_end)

    def value(self, nodes: Iterable[Node]) -> str:
        """The rule for what satisfies all of `nodes`. It is written later, so it may recur."""
        nodes = tuple(node for node in nodes if node.schema not in (True, {}))
        key = frozenset(nodes)
        if key not in self._named:
            rule = self._named[key] = self.rules.new()
            self._unwritten += [(rule, shape) for shape in self._document.shapes(nodes)]
        return self._named[key]

    def finish(self) -> None:
        for rule, shape in self._unwritten:  # which grows meanwhile
            if (constants := shape.constants) is not None:
                for value in constants:
                    if self._document.allows(shape.nodes, value):
                        self.rules.add(rule, literal(json.dumps(value, ensure_ascii=False)))
                continue
            self._document.check_rivals(shape)
            for kind in filter(shape.intended_types.__contains__, TYPES):
                self._add(rule, kind, shape)

    def _add(self, rule: str, kind: str, shape: Shape) -> None:
        match kind:
            case "object":
                self._add_objects(rule, shape)
            case "array":
                self._add_arrays(rule, shape)
            case "string":
                self.rules.add(rule, self._string(shape))
            case "number":
                self.rules.add(rule, self._number(shape, whole=False))
            case "integer" if "number" not in shape.intended_types:
                self.rules.add(rule, self._number(shape, whole=True))
            case "boolean":
                self.rules.add(rule, either(['"true"', '"false"']))
            case "null":
                self.rules.add(rule, '"null"')

    # Every rule costs masks to compute and to send, so equal numbers and strings share one.

    def _number(self, shape: Shape, whole: bool) -> str:
        key = (whole, *(tuple(shape.all(keyword)) for keyword in _NUMBER_KEYWORDS))
        if key not in self._named:
            self._named[key] = number_rule(self.rules, shape, whole)
        return self._named[key]

    def _string(self, shape: Shape) -> str:
        body = _string_body(shape)
        if body not in self._named:
            rule = self._named[body] = self.rules.new()
            if body is None:
                self.rules.add(rule, _QUOTE, self._string_end)
            elif body:
                self.rules.add(rule, _QUOTE, body, _QUOTE)
        return self._named[body]

    def _add_arrays(self, rule: str, shape: Shape) -> None:
        least, most = shape.span("Items")
        if most is not None and least > most:
            return
        for node in shape.having("uniqueItems"):
            if node.schema["uniqueItems"] and most not in (0, 1):
                raise unsupported(node, "uniqueItems")
        if least == 0:
            self.rules.add(rule, '"["', _SPACE, '"]"')

        leading = max([1, *map(len, shape.all("prefixItems"))])
        rest = self.rules.new()
        self.rules.add(rule, '"["', _SPACE, rest, _SPACE, '"]"')
        for count in range(1, (leading if most is None else min(leading, most)) + 1):
            item = self.value(shape.item(count - 1))
            if count >= least:
                self.rules.add(rest, item)
            if count < leading:
                here, rest = rest, self.rules.new()
                self.rules.add(here, item, '","', _SPACE, rest)
            elif count != most:
                more = self._more(self.value(shape.item(count)))
                self.rules.add(
                    rest, item, more + times(max(least - count, 1), most and most - count)
                )

    def _add_objects(self, rule: str, shape: Shape) -> None:
        least, most = shape.span("Properties")
        required, names = set(shape.required), shape.names
        extra = self._extra_member(shape)
        if extra and least > len(names) + 1:
            why = "undeclared keys may repeat"
            raise unsupported(shape.having("minProperties")[0], "minProperties", why)
        if least == 0 and not required:
            self.rules.add(rule, '"{"', _SPACE, '"}"')

        # A state is the members still to come. There is one for each count that must be told apart.
        enough = least if most is None else most
        states = {0: self.rules.new()}
        self.rules.add(rule, '"{"', _SPACE, states[0], _SPACE, '"}"')
        owed = len(required)
        for name in names:
            member = self._member(shape, name)
            owed -= name in required
            following: dict[int, str] = {}
            for count, state in states.items():
                if member and count != most:
                    tail = self._more(self._state(following, min(count + 1, enough)))
                    if not owed and count + 1 >= least:
                        self.rules.add(tail, '""')
                    self.rules.add(state, *member, tail)
                if name not in required:
                    self.rules.add(state, self._state(following, count))
            states = following

        for count, state in states.items():
            if extra and count != most and count + 1 >= least:  # extras may all be one key
                self.rules.add(state, extra)
                if (room := None if most is None else most - count - 1) != 0:
                    self.rules.add(state, extra, self._more(extra) + times(1, room))

    def _state(self, states: dict[int, str], count: int) -> str:
        if count not in states:
            states[count] = self.rules.new()
        return states[count]

    def _more(self, element: str) -> str:
        rule = self.rules.new()
        self.rules.add(rule, '","', _SPACE, element)
        return rule

    def _member(self, shape: Shape, name: str) -> tuple[str, ...] | None:
        if not self._document.allows(_key_schemas(shape), name):
            return None
        key = literal(json.dumps(name, ensure_ascii=False) + ":")
        return key, _SPACE, self.value(shape.member(name))

    def _extra_member(self, shape: Shape) -> str | None:
        """A property that the schema does not name."""
        if not shape.open:
            return None
        keys = _key_schemas(shape)
        values = []
        for node in shape.nodes:
            for pattern in node.schema.get("patternProperties", ()):
                keys.append(Node(f"{node.path}/patternProperties", {"pattern": pattern}))
                values.append(node.child("patternProperties", pattern))
                if shape.names or len(node.schema["patternProperties"]) > 1:
                    raise unsupported(
                        node, "patternProperties", "keys could fall under two schemas"
                    )
            if node.has("additionalProperties") and not node.schema.get("patternProperties"):
                values.append(node.child("additionalProperties"))
        if keys and shape.names:
            why = "it stands beside both declared and additional properties"
            raise unsupported(shape.having("propertyNames")[0], "propertyNames", why)
        rule = self.rules.new()
        key = (
            (_QUOTE, self._other_key(shape.names))
            if shape.names
            else [self.value([*keys, _STRINGS])]
        )
        self.rules.add(rule, *key, '":"', _SPACE, self.value(values))
        return rule

    def _other_key(self, names: list[str]) -> str:
        """The rest of a key that is none of `names`, whose value it would otherwise replace."""
        rule = self.rules.new()
        initials = sorted({name[0] for name in names if name})
        if "" not in names:
            self.rules.add(rule, _QUOTE)
        self.rules.add(
            rule, one_of(without(patterns.UNESCAPED, single(initials))), self._string_end
        )
        for initial in initials:
            if not without(single(initial), patterns.UNESCAPED):
                tails = [name[1:] for name in names if name.startswith(initial)]
                self.rules.add(rule, literal(initial), self._other_key(tails))
        return rule


def _key_schemas(shape: Shape) -> list[Node]:
    return [node.child("propertyNames") for node in shape.having("propertyNames")]


def _string_body(shape: Shape) -> str | None:
    """What stands between the quotes. None is any text, and an empty expression is no text."""
    shortest, longest = shape.span("Length")
    if longest is not None and shortest > longest:
        return ""
    demands = {}
    for node in shape.having("format"):
        if (name := node.schema["format"]) in formats.PATTERNS:
            demands[formats.PATTERNS[name]] = node, "format"
        elif name not in formats.FREE and shape.having("type"):
            raise unsupported(node, "format", f"{name!r} is not a known format")
    for node in shape.having("pattern"):
        pattern = node.schema["pattern"]
        demands[_PYDANTIC_DECIMAL.get(pattern, pattern)] = node, "pattern"
    if not demands:
        bounded = shortest or longest is not None
        return patterns.json_text(r"[^\x00]*", shortest, longest) if bounded else None
    pattern, (node, keyword) = demands.popitem()
    if demands:
        raise unsupported(node, keyword, "a string can follow only one pattern or format")
    try:
        return patterns.json_text(pattern, shortest, longest)
    except patterns.BadPattern as error:
        raise unsupported(node, keyword, str(error)) from None
