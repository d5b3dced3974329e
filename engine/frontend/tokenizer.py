"""Prompts to tokens, and tokens to text."""

import itertools
import re
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NoReturn

from engine.errors import EngineError, InvalidRequest
from engine.models.files import is_gguf
from engine.protocol.grammar import Vocabulary

# Byte-level vocabularies write a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE}
_BYTE_OF |= dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100))
_BYTE_LEVEL = re.compile(f"[{re.escape(''.join(map(chr, _BYTE_OF)))}]*")

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
_IMPORTING = threading.Lock()  # a thread that waits for transformers' import gets an empty module


def has_tokenizer(folder: Path) -> bool:
    return is_gguf(folder) or any((folder / name).exists() for name in _TOKENIZER_FILES)


def _load(folder: Path, trust_remote_code: bool) -> Any:
    if is_gguf(folder):
        with _IMPORTING:
            from transformers import PreTrainedTokenizerFast

        from engine.models.gguf.header import read_header
        from engine.models.gguf.tokenizer import tokenizer_options

        return PreTrainedTokenizerFast(**tokenizer_options(read_header(folder)))
    with _IMPORTING:
        from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


class Tokenizer:
    """A model's tokenizer. Safe to use from several threads."""

    text_alone: Callable[[int], str] | None = None
    """A token's text, if the decoder is one for which tokens before it make no difference."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        if not has_tokenizer(folder):
            raise EngineError(f"{folder} has no tokenizer: name one with the tokenizer setting")
        try:
            self.hf_tokenizer = _load(folder, trust_remote_code)
            self._backend = self.hf_tokenizer.backend_tokenizer
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise EngineError(f"cannot load the tokenizer in {folder}: {cause}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.folder: Path | None = folder
        self._is_byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._added = added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {entry.content: token for token, entry in added.items()}
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.end_tokens = {self.hf_tokenizer.eos_token_id} - {None}
        self.size = max(self._backend.get_vocab().values()) + 1
        self._packed_texts = Vocabulary.pack(list(map(self.token_bytes, range(self.size))))
        self._bos = self.hf_tokenizer.bos_token_id
        if type(self._backend.decoder).__name__ == "ByteLevel":
            self.text_alone = cache(lambda token: self.decode([token]))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        encoding, skip = self._encode(text, add_special_tokens, offsets=False)
        return encoding.ids[skip:]

    def encode_with_offsets(
        self, text: str, add_special_tokens: bool = True
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokens, and their spans in characters."""
        encoding, skip = self._encode(text, add_special_tokens, offsets=True)
        return encoding.ids[skip:], encoding.offsets[skip:]

    def _encode(self, text: str, add_special_tokens: bool, offsets: bool) -> tuple[Any, int]:
        """The encoding, and how many tokens to skip so that a BOS in the text is not doubled."""
        # Only the batch forms release the GIL.
        encode = self._backend.encode_batch if offsets else self._backend.encode_batch_fast
        (encoding,) = encode([text], add_special_tokens=add_special_tokens)
        added_one = encoding.special_tokens_mask[:2] == [1, 0]
        return encoding, added_one and encoding.ids[:2] == [self._bos] * 2

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens."""
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which need not be whole characters."""
        piece = self._backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level and _BYTE_LEVEL.fullmatch(piece):
            return piece.translate(_BYTE_OF).encode("latin-1")
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    def vocabulary(self, size: int, end_tokens: set[int]) -> Vocabulary:
        """For logits of this width."""
        controls = (token for token in self.special_tokens - end_tokens if token < size)
        by_text = {self._added[token].content: token for token in controls}
        return Vocabulary(self._packed_texts, by_text, size, sorted(end_tokens))

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def tokens_starting_with(self, prefix: bytes) -> list[int]:
        pieces = itertools.islice(self._by_bytes, bisect_left(self._by_bytes, (prefix,)), None)
        return [
            token for _, token in itertools.takewhile(lambda p: p[0].startswith(prefix), pieces)
        ]

    @cached_property
    def _by_bytes(self) -> list[tuple[bytes, int]]:
        tokens = set(range(self._backend.get_vocab_size())) - self.special_tokens
        return sorted((self.token_bytes(token), token) for token in tokens)


class NoTokenizer(Tokenizer):
    """For random weights with no tokenizer: prompts are token ids, and a token's text is its id."""

    def __init__(self) -> None:
        self.folder = None
        self.size = 0
        self.added_tokens = {}
        self.special_tokens = frozenset()
        self.end_tokens = set()
        self._packed_texts = Vocabulary.pack([])

    def _encode(self, text: str, add_special_tokens: bool, offsets: bool) -> NoReturn:
        raise InvalidRequest("this model has no tokenizer: send token ids", "prompt")

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(f" {token}" for token in tokens)

    def token_bytes(self, token: int) -> bytes:
        return b" %d" % token

    def tokens_starting_with(self, prefix: bytes) -> NoReturn:
        raise InvalidRequest("this model has no tokenizer", "token_healing")
