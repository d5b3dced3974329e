"""Writing a call's XML parameters, and reading them as the JSON object that clients expect.

A string has no quotes there, so in most styles only the tool's schema tells `"12"` from `12`.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from engine.frontend.chat.cursor import Cursor, Reading, Sink, unspaced
from engine.frontend.chat.json_values import as_text
from engine.structured_output.alternatives import TYPES, type_of
from engine.structured_output.xml_rules import JSON_WORDS, XmlStyle

_ANY, _STRING = frozenset(TYPES), frozenset({"string"})
_DEEPEST = 32


def write_xml_arguments(arguments: Mapping[str, Any], style: XmlStyle) -> str:
    def member(key: str, value: Any) -> str:
        key_end = style.key_end if isinstance(value, str) else style.json_key_end or style.key_end
        return style.key_start + key + key_end + as_text(value) + style.value_end + style.tail

    return "".join(map(member, arguments, arguments.values()))


def read_xml_arguments(
    cursor: Cursor, style: XmlStyle, schema: dict[str, Any], sink: Sink
) -> Reading[bool]:
    """Write the parameters to `sink` as JSON. False if the reply ends before they do."""
    sink("{")
    comma, key_start = "", [unspaced(style.key_start)]
    key_ends = list(filter(None, [style.key_end, style.json_key_end]))
    while (yield from cursor.take(key_start)):
        letters: list[str] = []
        if not (key_end := (yield from cursor.until(key_ends, letters.append))):
            return False
        key = "".join(letters)
        sink(f"{comma}{_quoted(key)}: ")
        if style.json_key_end:
            types = _STRING if key_end == style.key_end else _ANY - _STRING
        else:
            types = _TypeResolver(schema).of(schema, key)
        if not (yield from _read_value(cursor, style.value_end, types, sink)):
            return False
        comma = ", "
    if cursor.take_partial(key_start) is not None:
        return False
    sink("}")
    return True


def _read_value(cursor: Cursor, end: str, types: frozenset[str], sink: Sink) -> Reading[bool]:
    """Stream a value that must be a string. Buffer any other until its closing tag."""
    if types == _STRING:
        sink('"')
        ended = yield from cursor.until([end], lambda text: sink(_quoted(text)[1:-1]))
        sink('"' if ended else "")
        return bool(ended)
    pieces: list[str] = []
    ended = yield from cursor.until([end], pieces.append)
    text = "".join(pieces)
    if ended:
        sink(_as_json(text, types))
    else:
        sink(_quoted(text)[:-1] if "string" in types else text)
    return bool(ended)


def _as_json(text: str, types: frozenset[str]) -> str:
    """Convert a value to JSON. If the schema admits both `"12"` and `12`, choose `12`."""
    literal = JSON_WORDS.get(text.strip(), text.strip())
    with suppress(msgspec.DecodeError, RecursionError):
        kind = type_of(msgspec.json.decode(literal))
        if "string" not in types or kind in types - {"string"}:
            return literal
    return _quoted(text)


class _TypeResolver:
    """Finds the JSON types that a schema admits, visiting each subschema once.

    It runs on the event loop, so it cannot use the grammar's `Alternatives`, which can be slow.
    """

    def __init__(self, root: dict[str, Any]) -> None:
        self._resolver = Registry().with_resource("", Resource.opaque(root)).resolver()
        self._known: dict[tuple[int, str | None], frozenset[str]] = {}

    def of(self, schema: Any, key: str | None = None, depth: int = 0) -> frozenset[str]:
        """The types that the schema admits or, given a key, that it admits for that property."""
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return frozenset() if schema is False else _ANY
        if (known := self._known.get((id(schema), key))) is not None:
            return known
        self._known[id(schema), key] = _ANY
        types = _own_types(schema) if key is None else self._of_property(schema, key, depth)
        for part in (self._target(schema.get("$ref")), *_listed(schema.get("allOf"))):
            types &= self.of(part, key, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if options := _listed(schema.get(keyword)):
                if key is not None:  # a model writes a key of the option that it has chosen
                    options = [option for option in options if self._has(option, key)] or options
                types &= frozenset().union(*(self.of(one, key, depth + 1) for one in options))
        self._known[id(schema), key] = types
        return types

    def _of_property(self, schema: dict[str, Any], key: str, depth: int) -> frozenset[str]:
        if key in (properties := _mapping(schema.get("properties"))):
            return self.of(properties[key], None, depth + 1)
        # A caller's pattern could take any time to match, so each is taken as one that may.
        patterns = _mapping(schema.get("patternProperties")).values()
        options = [*patterns, schema.get("additionalProperties")]
        return frozenset().union(*(self.of(option, None, depth + 1) for option in options))

    def _has(self, schema: Any, key: str) -> bool:
        both = schema, self._target(_mapping(schema).get("$ref"))
        return any(key in _mapping(_mapping(one).get("properties")) for one in both)

    def _target(self, reference: object) -> Any:
        """What a reference points to within the schema, or None."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        with suppress(Unresolvable, TypeError, ValueError):
            return self._resolver.lookup(reference).contents
        return None


def _own_types(schema: dict[str, Any]) -> frozenset[str]:
    named = _listed(schema.get("type")) or [schema.get("type")]
    types = frozenset(name for name in _ANY if name in named) or _ANY
    if "number" in types:
        types |= {"integer"}
    if schema.get("nullable") is True:  # OpenAPI's spelling
        types |= {"null"}
    if values := [schema["const"]] if "const" in schema else _listed(schema.get("enum")):
        types &= {type_of(value) for value in values}
    return types


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
