"""What a reply must look like, as a caller states it and as the core receives it."""

import zlib
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from engine.errors import InvalidRequest


class StructuredOutputs(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The form of a reply. Set exactly one form. Values are checked when a request is made."""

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
    strict: bool = True
    """Refuse a `json` schema with a keyword that cannot be enforced, rather than skip it."""


class CompiledGrammar(msgspec.Struct):
    backend: Literal["guidance", "xgrammar"]
    key: bytes
    """Equal keys mean equal grammars, for one vocabulary."""
    data: bytes
    markers: Sequence[str] = ()
    """The control tokens that the reply may hold."""
    unenforced: Sequence[str] = ()
    """The schema keywords that were skipped."""
    property_names: Sequence[str] = ()
    """As JSON strings in their declared order, for drafts."""


class Vocabulary(msgspec.Struct):
    """All that a grammar backend needs of a tokenizer, so that it need not load one."""

    packed_texts: bytes
    control_tokens: dict[str, int]
    size: int
    """The width of the logits, which may be more than the tokenizer's size."""
    end_tokens: list[int]

    @staticmethod
    def pack(texts: Sequence[bytes]) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(texts), 1)

    def texts(self) -> list[bytes]:
        """Each token's bytes. Control tokens and padding have none."""
        texts = msgspec.msgpack.decode(zlib.decompress(self.packed_texts), type=list[bytes])
        texts = (texts + [b""] * self.size)[: self.size]
        for token in (*self.control_tokens.values(), *self.end_tokens):
            texts[token] = b""
        return texts


def refusal(cause: str, param: str = "structured_outputs") -> InvalidRequest:
    """Make an InvalidRequest. The cause may quote the caller's text, so it is cut to one line."""
    line = " ".join(cause.split())
    return InvalidRequest(line if len(line) <= 400 else f"{line[:400]}...", param)
