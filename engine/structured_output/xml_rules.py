"""A tool's arguments as XML parameters, in Lark. Strings have no quotes there."""

# ruff: noqa: RUF001 (DeepSeek's tokens are written with full-width bars)

from dataclasses import dataclass

from engine.structured_output.json_rules import JsonRules
from engine.structured_output.lark import Lark, either, literal, text_without
from engine.structured_output.members import any_order
from engine.structured_output.values import Object, Value


@dataclass(frozen=True)
class XmlStyle:
    """An argument is written `key_start KEY key_end VALUE value_end tail`."""

    key_start: str
    key_end: str
    value_end: str
    tail: str = "\n"
    json_key_end: str | None = None
    """In some styles, this replaces `key_end` before a value that is not a string."""


XML_STYLES = {
    "xml": XmlStyle("<parameter=", ">\n", "\n</parameter>"),
    "glm45_xml": XmlStyle("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    "glm47_xml": XmlStyle("<arg_key>", "</arg_key><arg_value>", "</arg_value>", tail=""),
    "minimax_xml": XmlStyle('<parameter name="', '">', "</parameter>"),
    "deepseek_xml": XmlStyle(
        '<｜DSML｜parameter name="',
        '" string="true">',
        "</｜DSML｜parameter>",
        json_key_end='" string="false">',
    ),
}

# Templates print these as Python does, so models have learnt both spellings.
PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
JSON_WORDS = {python: word for word, python in PYTHON_WORDS.items()}


def xml_arguments(lark: Lark, rules: JsonRules, root: Value, style: XmlStyle, closed: bool) -> str:
    """With `closed`, the style's tail follows the last parameter too."""
    tail, separator = (style.tail, "") if closed else ("", style.tail)

    def members(key: str, value: Value) -> str:
        """`key` is a terminal's body."""
        end, options = style.value_end + tail, []
        if rule := rules.recursive_string(value, end):
            options.append((style.key_end, f"{rule} {lark.fixed(end)}"))
        elif strings := rules.bare_strings(value.alternatives):
            text = lark.between("", f"({strings} & {text_without([style.value_end])})", end)
            options.append((style.key_end, text))
        if value.others:
            words = [literal(PYTHON_WORDS[w]) for w in PYTHON_WORDS if literal(w) in value.others]
            text = f"{either([*value.others, *words])} {lark.fixed(end)}"
            options.append((style.json_key_end or style.key_end, text))
        return either(
            f"{lark.between(style.key_start, key, key_end)} {lark.rule(text)}"
            for key_end, text in options
        )

    def parameters(one: Object) -> str:
        named = {
            name: members(literal(name), value)
            for name, value in one.named.items()
            if value.possible
        }
        any_key = '/[^<>"\\n]+/' if '"' in style.key_end else "/[^<>\\n]+/"
        extras = [members(f"({any_key} & {e.bare_key})", e.value) for e in one.extras()]
        return any_order(lark, one.members(named, extras), literal(separator), '""')

    objects = [one for one in root.containers if isinstance(one, Object) and one.is_possible()]
    return either(map(parameters, objects))
