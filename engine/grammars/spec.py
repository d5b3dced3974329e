"""What a reply must look like, as a caller states it and as the core receives it."""

from collections.abc import Sequence
from typing import Any

import msgspec

from engine.errors import InvalidRequest


class StructuredOutputs(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The form of a reply. Set exactly one field. Values are checked when a request is made."""

    json: dict[str, Any] | bool | str | None = None
    """A JSON schema, or its JSON text."""
    json_object: bool = False
    """Any JSON object."""
    regex: str | None = None
    """A pattern that the whole reply matches."""
    choice: Sequence[str] | None = None
    """The reply is one of these."""
    grammar: str | None = None
    """EBNF, starting at the rule `root`."""
    structural_tag: dict[str, Any] | str | None = None
    """xgrammar's `{"type": "structural_tag", "format": ...}`, or its JSON text."""


class CompiledGrammar(msgspec.Struct):
    key: bytes
    """Equal keys mean equal grammars, for one vocabulary."""
    data: bytes
    markers: Sequence[str] = ()
    """The control tokens that the reply may hold."""


class Vocabulary(msgspec.Struct):
    tokenizer_folder: str
    size: int
    """The width of the logits, which may be more than the tokenizer's size."""
    end_tokens: list[int]
    trust_remote_code: bool = False


def refusal(cause: str) -> InvalidRequest:
    """A cause may quote the caller's text, so it is cut to one short line."""
    line = " ".join(cause.split())
    return InvalidRequest(line if len(line) <= 400 else f"{line[:400]}...", "structured_outputs")
