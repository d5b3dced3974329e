"""The property names of a grammar's schemas, in the order that a reply is likely to have."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

MAX_KEYS = 512
_DEFINITIONS = "$defs", "definitions"


def declared_keys(format: Any) -> list[str]:
    """Each as a JSON string. They only guide drafts, so an unusual `$ref` is skipped."""
    names = islice(_names(format), MAX_KEYS)
    return [json.dumps(name, ensure_ascii=False) for name in names]


def _names(root: Any) -> Iterator[str]:
    """Depth first, and without recursion, since a chain of references may be long."""
    stack: list[tuple[str | None, Any, dict[str, Any]]] = [(None, root, {})]
    seen = set[int]()
    while stack:
        name, node, definitions = stack.pop()
        if name is not None:
            yield name
        if isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, dict):
                own = (node[key] for key in _DEFINITIONS if isinstance(node.get(key), dict))
                definitions = next(own, definitions)
            stack += [(*child, definitions) for child in _children(node, definitions)][::-1]


def _children(node: Any, definitions: dict[str, Any]) -> Iterator[tuple[str | None, Any]]:
    for keyword, value in node.items() if isinstance(node, dict) else enumerate(node):
        if keyword == "properties" and isinstance(value, dict):
            yield from value.items()
        elif keyword == "$ref" and isinstance(value, str):
            yield None, definitions.get(value.rpartition("/")[2])
        elif keyword not in _DEFINITIONS:
            yield None, value
