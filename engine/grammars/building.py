"""The work of the compiler process: from a caller's spec to the bytes that the core loads."""

import json
import re
import zlib

import msgspec
import xgrammar

from engine.errors import InvalidRequest
from engine.grammars.sources import tag_format
from engine.grammars.spec import StructuredOutputs, Vocabulary, refusal
from engine.grammars.tokens import Tokens

MAX_COMPILED_BYTES = 128 << 20
MAX_SENT_BYTES = 16 << 20

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


class Builder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # One thread, because the core is using the others.
        info = Tokens(vocabulary).info
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_limit_bytes=256 << 20)

    def build(self, source: bytes) -> bytes:
        """`source` is a `StructuredOutputs` as JSON. Raises InvalidRequest."""
        try:
            spec = msgspec.json.decode(source, type=StructuredOutputs)
            tag = json.dumps({"type": "structural_tag", "format": tag_format(spec)})
            compiled = self._compiler.compile_structural_tag(tag)
            if compiled.memory_size_bytes <= MAX_COMPILED_BYTES:
                data = zlib.compress(compiled.serialize_json().encode(), 3)
                if len(data) <= MAX_SENT_BYTES:
                    return data
        except InvalidRequest:
            raise
        except RecursionError:
            raise refusal("the grammar is nested too deeply") from None
        except MemoryError:
            pass
        except Exception as error:  # xgrammar's faults share no narrower type
            if "bad_alloc" not in str(error):
                raise refusal(f"invalid grammar: {_LOG_PREFIX.sub('', str(error))}") from None
        raise refusal("the grammar is too large once compiled")
