"""Reading a JSON schema: `$ref`, `allOf`, `anyOf` and `oneOf` are multiplied out into shapes."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from engine.grammars.spec import refusal

MAX_SHAPES = 4096
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

_REFUSED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_HINTS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


@dataclass(frozen=True)
class Node:
    """A schema, known by its place in the document."""

    path: str
    schema: Any = field(compare=False)
    rebased: bool = field(default=False, compare=False)
    """It is under an `$id` of its own, which changes what a `$ref` means."""

    def has(self, keyword: str) -> bool:
        return isinstance(self.schema, dict) and keyword in self.schema

    def child(self, *steps: str | int) -> "Node":
        node = self
        for step in steps:
            schema = node.schema[step]
            rebased = node.rebased or (isinstance(schema, dict) and type(schema.get("$id")) is str)
            token = str(step).replace("~", "~0").replace("/", "~1")
            node = Node(f"{node.path}/{token}", schema, rebased)
        return node

    def own_keywords(self) -> "Node":
        applicators = ("$ref", "allOf", "anyOf", "oneOf")
        return Node(self.path, {k: v for k, v in self.schema.items() if k not in applicators})

    def children(self, keyword: str) -> list["Node"]:
        count = len(self.schema.get(keyword, ()))
        return [self.child(keyword, index) for index in range(count)]


@dataclass(frozen=True)
class Shape:
    """One way to satisfy a schema: the keywords of all of `nodes`, with no choice left open."""

    nodes: tuple[Node, ...] = ()
    rivals: tuple[Node, ...] = ()
    """The options of a `oneOf` that were not taken, and so must not match."""

    def __and__(self, other: "Shape") -> "Shape":
        return Shape(tuple(dict.fromkeys(self.nodes + other.nodes)), self.rivals + other.rivals)

    def having(self, keyword: str) -> list[Node]:
        return [node for node in self.nodes if node.has(keyword)]

    def all(self, keyword: str) -> list[Any]:
        return [node.schema[keyword] for node in self.having(keyword)]

    def span(self, noun: str) -> tuple[int, int | None]:
        """The tightest of, say, `minItems` and `maxItems`."""
        return (
            max(map(int, self.all(f"min{noun}")), default=0),
            min(map(int, self.all(f"max{noun}")), default=None),
        )

    @property
    def types(self) -> set[str]:
        allowed = set(TYPES)
        for stated in self.all("type"):
            names = {stated} if isinstance(stated, str) else set(stated)
            allowed &= names | ({"integer"} if "number" in names else set())
        return allowed

    @property
    def intended_types(self) -> set[str]:
        """Whoever writes `properties` and no `type` wants an object."""
        hinted = {name for name, keywords in _HINTS.items() if any(map(self.having, keywords))}
        if hinted and not self.having("type"):
            return hinted | ({"integer"} if "number" in hinted else set())
        return self.types

    @property
    def constants(self) -> list[Any] | None:
        """A list that holds every value of this shape, if it has one."""
        return min(
            [[value] for value in self.all("const")] + self.all("enum"), key=len, default=None
        )

    @property
    def required(self) -> list[str]:
        return list(itertools.chain(*self.all("required")))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.all("properties"), self.required)))

    @property
    def open(self) -> bool:
        """Whether to write properties beyond `names`: only if the schema invites them."""
        invitations = self.all("additionalProperties")
        if self.having("patternProperties"):
            return True
        return False not in invitations if invitations else not self.having("properties")

    def member(self, name: str) -> list[Node]:
        found = []
        for node in self.nodes:
            patterns = node.schema.get("patternProperties", ())
            own = [node.child("patternProperties", p) for p in patterns if re.search(p, name)]
            if name in node.schema.get("properties", ()):
                own.append(node.child("properties", name))
            if not own and node.has("additionalProperties"):
                own.append(node.child("additionalProperties"))
            found += own
        return found

    def item(self, index: int) -> list[Node]:
        found = []
        for node in self.nodes:
            if index < len(node.schema.get("prefixItems", ())):
                found.append(node.child("prefixItems", index))
            elif node.has("items"):
                found.append(node.child("items"))
        return found


def unsupported(node: Node, keyword: str, why: str = "") -> Exception:
    return refusal(f"`{keyword}` at {node.path} cannot be enforced" + (f": {why}" if why else ""))


class Document:
    def __init__(self, schema: Any) -> None:
        self.root = Node("#", schema)
        _check_syntax(self.root)
        self._validator = Draft202012Validator(schema, registry=Registry())  # which fetches nothing
        self._shapes: dict[Node, list[Shape] | None] = {}
        draft = schema.get("$schema", "") if isinstance(schema, dict) else ""
        self._before_2020 = bool(re.search("draft-0|2019", draft))

    def shapes(self, nodes: Iterable[Node]) -> list[Shape]:
        """The ways to satisfy all of `nodes`."""
        return functools.reduce(_product, map(self._expand, nodes), [Shape()])

    def allows(self, nodes: Iterable[Node], value: Any) -> bool:
        try:
            return all(self._validator.evolve(schema=node.schema).is_valid(value) for node in nodes)
        except Unresolvable as error:
            raise refusal(f"`$ref` {error.ref!r} does not point into this schema") from None

    def check_rivals(self, shape: Shape) -> None:
        """A grammar can only offer options, so those of a `oneOf` must exclude one another."""
        for rival in shape.rivals:
            if not all(self._excludes(shape, other) for other in self._expand(rival)):
                place = Node(rival.path.rpartition("/oneOf/")[0], None)
                raise unsupported(place, "oneOf", "its options may overlap, so use anyOf")

    def _excludes(self, ours: Shape, theirs: Shape, depth: int = 3) -> bool:
        """True only if nothing that is written for `ours` satisfies `theirs`."""
        both = ours & theirs
        if (constants := both.constants) is not None:
            # The `oneOf` in question would reject the very overlap that is being looked for.
            nodes = [node.own_keywords() for node in both.nodes]
            return not any(self.allows(nodes, value) for value in constants)
        shared = ours.intended_types & theirs.types
        if shared != {"object"} or not depth:
            return not shared
        if not ours.open and set(theirs.required) - set(ours.names):
            return True
        return any(
            all(
                self._excludes(mine, other, depth - 1)
                for mine in self.shapes(ours.member(name))
                for other in self.shapes(theirs.member(name))
            )
            for name in ours.required
        )

    def _expand(self, node: Node) -> list[Shape]:
        if isinstance(node.schema, bool):
            return [Shape()] if node.schema else []
        if node not in self._shapes:
            self._shapes[node] = None
            self._shapes[node] = self._multiply_out(node)
        if (shapes := self._shapes[node]) is None:
            raise unsupported(node, "$ref", "it is defined as itself")
        return shapes

    def _multiply_out(self, node: Node) -> list[Shape]:
        for keyword in filter(node.has, _REFUSED):
            raise unsupported(node, keyword)
        if self._before_2020 and node.has("prefixItems") and node.has("items"):
            raise unsupported(node, "prefixItems", "`$schema` names a draft that lacks it")
        parts = node.children("allOf") + ([self._target(node)] if node.has("$ref") else [])
        shapes = _product([Shape((node,))], self.shapes(parts))
        if options := node.children("anyOf"):
            shapes = _product(shapes, [shape for o in options for shape in self._expand(o)])
        if options := node.children("oneOf"):
            exclusive = [
                shape & Shape(_discriminator(node), tuple(o for o in options if o is not option))
                for option in options
                for shape in self._expand(option)
            ]
            shapes = _product(shapes, exclusive)
        return shapes

    def _target(self, node: Node) -> Node:
        reference = node.schema["$ref"]
        start, *steps = unquote(reference).split("/")
        if start != "#" or node.rebased:
            raise unsupported(node, "$ref", "only a pointer from the root, as in #/$defs/A, can")
        target = self.root
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.child(int(key) if isinstance(target.schema, list) else key)
        except (LookupError, TypeError, ValueError):
            raise unsupported(node, "$ref", f"there is nothing at {reference}") from None
        if target not in self._shapes:  # it may be where the first check did not look
            _check_syntax(target)
        return target


def _check_syntax(node: Node) -> None:
    try:
        Draft202012Validator.check_schema(node.schema)
    except SchemaError as error:
        path = node.child(*error.absolute_path).path
        raise refusal(f"the schema is invalid at {path}: {error.message}") from None


def _discriminator(node: Node) -> tuple[Node, ...]:
    """pydantic leaves a union's tag out of `required` when it has a default, but needs it."""
    match node.schema.get("discriminator"):
        case {"propertyName": str(name)}:
            return (Node(f"{node.path}/discriminator", {"required": [name]}),)
    return ()


def _product(left: Sequence[Shape], right: Sequence[Shape]) -> list[Shape]:
    if len(left) * len(right) > MAX_SHAPES:
        raise refusal(f"`anyOf` and `oneOf` give one value more than {MAX_SHAPES} alternatives")
    return [one & other for one in left for other in right]
