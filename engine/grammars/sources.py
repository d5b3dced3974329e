"""What a caller asked for, as a structural tag that xgrammar enforces in full."""

from typing import Any

import msgspec

from engine.grammars import patterns
from engine.grammars.ebnf import either, literal
from engine.grammars.json_rules import schema_grammar
from engine.grammars.spec import StructuredOutputs, refusal

MAX_DEPTH = 128

# The fields of a format that hold other formats.
_NESTING = ("content", "elements", "tags", "rules", "begin", "end")


def tag_format(spec: StructuredOutputs) -> dict[str, Any]:
    given = [name for name, value in msgspec.structs.asdict(spec).items() if value is not None]
    if not spec.json_object:
        given.remove("json_object")
    match given:
        case ["json"]:
            return _grammar(schema_grammar(_document(spec.json, "json")))
        case ["json_object"]:
            return _grammar(schema_grammar({"type": "object"}))
        case ["regex"]:
            return _regex(spec.regex or "")
        case ["choice"] if spec.choice:
            return _grammar(f"root ::= {either(map(literal, dict.fromkeys(spec.choice)))}")
        case ["choice"]:
            raise refusal("choice is empty")
        case ["grammar"]:
            return _grammar(spec.grammar or "")
        case ["structural_tag"]:
            match _document(spec.structural_tag, "structural_tag"):
                case {"type": "structural_tag", "format": dict(root)}:
                    return _screened(root)
            raise refusal('structural_tag must be {"type": "structural_tag", "format": {...}}')
    raise refusal(f"set exactly one of {', '.join(spec.__struct_fields__)}")


def _document(value: Any, field: str) -> Any:
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except msgspec.DecodeError as error:
            raise refusal(f"{field} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    if level:
        raise refusal(f"{field} is nested more than {MAX_DEPTH} deep")
    return value


def _screened(part: Any) -> Any:
    """Malformed parts pass through, for xgrammar to name their fault."""
    match part:
        case list():
            return [_screened(element) for element in part]
        case {"type": "regex", "pattern": str(pattern)}:
            return _regex(pattern)
        case {"type": "qwen_xml_parameter"}:
            raise refusal("`qwen_xml_parameter` cannot be enforced: only JSON can")
        case {"json_schema": _, "any_order": True}:
            raise refusal("`any_order` cannot be enforced: it stops checking `required`")
        case {"json_schema": _, "excludes": [_, *_]}:
            raise refusal("`excludes` cannot be enforced together with a schema")
        case {"json_schema": schema} if part.get("style", "json") == "json":
            return _grammar(schema_grammar(schema))
        case {"json_schema": _}:
            raise refusal(f"`style` {part['style']!r} cannot be enforced: only JSON can")
        case dict():
            return part | {field: _screened(part[field]) for field in _NESTING if field in part}
    return part


def _regex(pattern: str) -> dict[str, Any]:
    try:
        return _grammar(f"root ::= {patterns.plain_text(pattern)}")
    except patterns.BadPattern as error:
        raise refusal(f"the regex cannot be enforced: {error}") from None


def _grammar(text: str) -> dict[str, Any]:
    return {"type": "grammar", "grammar": text}
