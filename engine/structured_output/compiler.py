"""The frontend's side: from what a caller asked for to grammars that the core can load."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from functools import partial

import msgspec

from engine.protocol.grammar import CompiledGrammar, StructuredOutputs, Vocabulary, refusal
from engine.structured_output.cache import SizedCache
from engine.structured_output.declared_keys import declared_keys
from engine.structured_output.lark import on_deep_stack
from engine.structured_output.sources import Format, as_format, needs_xgrammar
from engine.structured_output.tags import to_lark
from engine.structured_output.xgrammar_process import XgrammarProcess

MAX_SPEC_BYTES = 4 << 20
CACHE_BYTES = 64 << 20
THREADS = 2

Part = CompiledGrammar | bytes
"""A finished llguidance grammar, or a structural tag that xgrammar has yet to compile."""


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._xgrammar = XgrammarProcess(vocabulary)
        self._cache: SizedCache[list[Part]] = SizedCache(CACHE_BYTES)
        self._threads = asyncio.Semaphore(THREADS)

    async def compile(
        self, spec: StructuredOutputs, markers: Sequence[str] = ()
    ) -> list[CompiledGrammar]:
        """Compile to alternative grammars. `markers` are the control tokens that they allow."""
        source, key = await asyncio.to_thread(_encode, spec, markers)
        parts = self._cache.get(key) or await self._translate(key, source, markers)
        return [
            msgspec.structs.replace(await self._xgrammar.compile(part), markers=tuple(markers))
            if isinstance(part, bytes)
            else part
            for part in parts
        ]

    async def close(self) -> None:
        await self._xgrammar.close()

    async def _translate(self, key: bytes, source: bytes, markers: Sequence[str]) -> list[Part]:
        async with self._threads:
            if cached := self._cache.get(key):  # an equal request was ahead of this one
                return cached
            work = partial(translate, source, self._vocabulary, markers)
            parts = await asyncio.to_thread(on_deep_stack, work)
            size = sum(len(part if isinstance(part, bytes) else part.data) for part in parts)
            self._cache.put(key, parts, size)
            return parts


def translate(source: bytes, vocabulary: Vocabulary, markers: Sequence[str]) -> list[Part]:
    """Translate a `StructuredOutputs` in JSON to llguidance grammars, or to tags for xgrammar."""

    def one(format: Format) -> Part:
        if needs_xgrammar(format):
            return json.dumps({"type": "structural_tag", "format": format}).encode()
        grammar, unenforced = to_lark(format, vocabulary, markers)
        data = grammar.encode()
        key = hashlib.sha256(data).digest()
        return CompiledGrammar("guidance", key, data, (), unenforced, declared_keys(format))

    try:
        root = as_format(msgspec.json.decode(source, type=StructuredOutputs))
    except msgspec.ValidationError as error:
        raise refusal(str(error)) from None
    match root:
        case {"type": "union", "elements": [dict(first), dict(second)]}:
            return [one(first), one(second)]
    return [one(root)]


def _encode(spec: StructuredOutputs, markers: Sequence[str]) -> tuple[bytes, bytes]:
    """Return the spec as JSON, and its cache key. msgspec is avoided: it writes NaN as null."""
    try:
        fields = msgspec.structs.asdict(spec)
        source = json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise refusal("structured_outputs is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise refusal(f"structured_outputs is not valid JSON: {error}") from None
    if len(source) > MAX_SPEC_BYTES:
        raise refusal(f"structured_outputs is larger than {MAX_SPEC_BYTES >> 20} MiB")
    return source, hashlib.sha256(source + json.dumps(list(markers)).encode()).digest()
