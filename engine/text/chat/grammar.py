"""What holds a reply to its shape: xgrammar's structural tags, built as plain data."""

from typing import Any

import msgspec

from engine.errors import InvalidRequest
from engine.grammars.spec import StructuredOutputs
from engine.text.chat.formats import ReplyShape, Thinking
from engine.text.chat.values import check_json, decode_json
from engine.validation import checked

Format = dict[str, Any]

_PARAM = "structured_outputs"
# Models differ on a space or a newline here and there, but must not be able to loop on them.
_GAP: Format = {"type": "regex", "pattern": r"[ \n]{0,2}"}
_NEWLINES: Format = {"type": "regex", "pattern": r"\n{0,2}"}


def constraint(
    shape: ReplyShape, wanted: StructuredOutputs | None, forbid_calls: bool
) -> StructuredOutputs | None:
    """One constraint for the whole reply: its reasoning, then content in a wanted form or calls."""
    if shape.tools:
        answer = _answer_or_calls(shape, _callers_format(wanted) if wanted else None)
    elif wanted and shape.thinking:
        answer = _callers_format(wanted)
    elif forbid_calls and shape.format.trigger and not wanted:
        answer = _text_without([*shape.format.triggers, *shape.reserved])
    else:
        return wanted
    if shape.thinking:
        answer = _sequence(_reasoning(shape, shape.thinking), answer)
    return StructuredOutputs(structural_tag={"type": "structural_tag", "format": answer})


def _reasoning(shape: ReplyShape, thinking: Thinking) -> Format:
    start = "" if shape.already_thinking else thinking.start
    thoughts = _text_without([word for word in shape.reserved if word != thinking.end])
    block = _sequence(_tag(start, thoughts, thinking.end), _NEWLINES)
    return block if shape.already_thinking else {"type": "optional", "content": block}


def _answer_or_calls(shape: ReplyShape, answer: Format | None) -> Format:
    triggers, calls = shape.format.triggers, _calls(shape)
    any_trigger = _either(*map(_literal, triggers)) if triggers[1:] else _literal(triggers[0])
    only_calls = _sequence(_GAP, any_trigger, calls)
    if shape.must_call:
        return only_calls
    if answer:
        return _either(only_calls, answer)
    if not shape.format.trigger:
        # Nothing but its brace announces a call, so prose must start with something else.
        first = {"type": "regex", "pattern": r"[^{ \n\r\t]"}
        return _either(only_calls, _sequence(_GAP, first, _text_without(shape.reserved)))
    return {
        "type": "dispatch",
        "rules": [[trigger, calls] for trigger in triggers],
        "loop": False,
        "excludes": [word for word in shape.reserved if word not in triggers],
    }


def _calls(shape: ReplyShape) -> Format:
    """All that follows the trigger."""
    format = shape.format
    calls = {
        "type": "tags_with_separator",
        "tags": [
            _tag(format.header(name), _json(schema), format.after_arguments)
            for name, schema in shape.tools.items()
        ],
        "separator": format.separator,
        "at_least_one": True,
        "stop_after_first": not shape.parallel,
    }
    if format.opening.strip():  # a JSON list, which may stand apart from the trigger
        return _sequence(_GAP, _literal(format.opening), _GAP, calls, _literal(format.closing))
    return _sequence(_literal(format.opening), calls, _literal(format.closing))


def _callers_format(wanted: StructuredOutputs) -> Format:
    check_json(msgspec.structs.asdict(wanted), _PARAM)
    wanted = checked(wanted, StructuredOutputs)
    formats = []
    if wanted.json is not None:
        formats.append(_json(_decoded(wanted.json)))
    if wanted.json_object:
        formats.append(_json({"type": "object", "additionalProperties": True}))
    if wanted.regex is not None:
        formats.append({"type": "regex", "pattern": wanted.regex})
    if wanted.choice is not None:
        formats.append(_either(*map(_literal, wanted.choice)))
    if wanted.grammar is not None:
        formats.append({"type": "grammar", "grammar": wanted.grammar})
    if wanted.structural_tag is not None:
        tag = _decoded(wanted.structural_tag)
        if not isinstance(tag, dict) or not isinstance(tag.get("format"), dict):
            raise InvalidRequest(f"{_PARAM}: a structural tag needs a `format` object", _PARAM)
        formats.append(tag["format"])
    if len(formats) != 1:
        raise InvalidRequest(f"{_PARAM}: set exactly one field", _PARAM)
    return formats[0]


def _decoded(value: Any) -> Any:
    return decode_json(value, _PARAM) if isinstance(value, str) else value


def _literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def _json(schema: Any) -> Format:
    return {"type": "json_schema", "json_schema": schema}


def _text_without(words: list[str]) -> Format:
    return {"type": "any_text", "excludes": words}


def _tag(begin: str, content: Format, end: str) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*parts: Format) -> Format:
    return {"type": "sequence", "elements": [part for part in parts if part != _literal("")]}


def _either(*options: Format) -> Format:
    return {"type": "or", "elements": list(options)}
