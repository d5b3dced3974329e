"""Guessing how a reply goes on from its grammar alone: forced text, and JSON's keys and spacing."""

import re
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, pairwise

import numpy as np

from engine.errors import EngineError
from engine.protocol.grammar import Vocabulary
from engine.structured_output.matcher import Matcher

_MAX_BYTES = 96
_MAX_KEY_TRIES = 32
_TAIL_BYTES = 512  # of a reply, in which its habits are looked up
_FREE_TEXT_BYTES = 32  # with this many to choose from, a space is text and not layout
_SPACES = frozenset(b" \t\r\n")
_WORDS = re.compile(rb"(?s).+?(?= \S|\Z)")
_WORDS_AFTER_INDENT = re.compile(rb"(?s).+?(?=(?<! ) \S|(?<=  )\S|\Z)")
_OPEN_KEY = re.compile(rb'[{,]\s*("[^"]*)\Z')
_KEY = re.compile(rb'("[^"]*")\s*:')
_SPACING = {mark: re.compile(rb"%s(\s*)\"[^\"]*\":" % re.escape(mark)) for mark in (b"{", b",")}
_SPACING[b":"] = re.compile(rb'":(\s*)\S')


class Spelling:
    """Turns text into tokens much as a tokenizer would, from the vocabulary alone."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.texts = vocabulary.texts()
        self._ids = {text: token for token, text in enumerate(self.texts) if text}
        self.byte_tokens = [self._ids.get(bytes([byte]), -1) for byte in range(256)]
        self._bytes = np.flatnonzero(np.array(self.byte_tokens) >= 0)
        self._words, self._bits = np.divmod(np.array(self.byte_tokens)[self._bytes], 32)
        self._mask = np.empty(-(-vocabulary.size // 32), np.int32)
        self._merged = lru_cache(4096)(self._merge)

    def allowed_bytes(self, matcher: Matcher) -> set[int]:
        matcher.fill_bitmask(self._mask)
        return set(self._bytes[self._mask[self._words] >> self._bits & 1 == 1].tolist())

    def tokens(self, text: bytes, before: Sequence[int]) -> list[int]:
        """A space goes with the word after it, unless `before` has a whole indentation apart."""
        pairs = ((self.texts[first], self.texts[second]) for first, second in pairwise(before))
        apart = any(first.endswith(b"  ") and second[:1] == b'"' for first, second in pairs)
        words = (_WORDS_AFTER_INDENT if apart else _WORDS).findall(text)
        return [token for word in words for token in self._merged(word)]

    def _merge(self, word: bytes) -> list[int]:
        """Byte-pair encoding, with each token's id as its rank."""
        parts = [bytes([byte]) for byte in word]
        while word not in self._ids:
            ranks = (self._ids.get(first + second) for first, second in pairwise(parts))
            if not (merges := [(rank, at) for at, rank in enumerate(ranks) if rank is not None]):
                return [self._ids[part] for part in parts]
            at = min(merges)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [self._ids[word]]


class Guesser:
    """Guesses for one reply. Its `matcher` is its own, since a mask that fails breaks one."""

    def __init__(self, matcher: Matcher, spelling: Spelling, keys: Sequence[str]) -> None:
        """`keys` are the grammar's property names as JSON strings, in their declared order."""
        self._matcher, self._spelling = matcher, spelling
        self._keys = [key.encode() for key in keys]
        self._num_accepted, self._broken = 0, False

    def guess(self, reply: Sequence[int], deadline: float) -> list[int]:
        """The tokens that should follow `reply`. It stops at `deadline`, in `time.thread_time`."""
        if self._broken:
            return []
        latest, texts = reply[-_TAIL_BYTES // 4 :], self._spelling.texts
        text, guessed = b"".join([texts[token] for token in latest])[-_TAIL_BYTES:], b""
        try:
            for token in reply[self._num_accepted :]:
                self._matcher.accept(token)
            self._num_accepted = len(reply)
            while len(guessed) < _MAX_BYTES and time.thread_time() < deadline:
                if not (piece := next(filter(self._take, self._pieces(text + guessed)), b"")):
                    break
                guessed += piece
            self._matcher.rollback(len(guessed))
        except (EngineError, RuntimeError):  # the reply itself may never go that way
            self._broken = True
            return []
        return self._spelling.tokens(guessed, latest)

    def _pieces(self, text: bytes) -> Iterator[bytes]:
        """What may follow `text`, likeliest first."""
        if self._keys and (opened := _OPEN_KEY.search(text)):
            keys = (key for key in self._keys_in_turn(text) if key.startswith(opened[1]))
            yield from (key[len(opened[1]) :] + b":" for key in islice(keys, _MAX_KEY_TRIES))
        allowed = self._spelling.allowed_bytes(self._matcher)
        printed = allowed - _SPACES or allowed
        if self._keys and allowed & _SPACES and len(printed) < _FREE_TEXT_BYTES:
            if (spacing := _usual_spacing(text, closing=printed <= set(b"]}"))) is None:
                return
            yield spacing
        if len(printed) == 1:
            yield bytes(printed)
        elif printed == set(b'"}'):
            yield b'"'

    def _keys_in_turn(self, text: bytes) -> Iterator[bytes]:
        """Starting after the last that was written, as models keep to a schema's order."""
        last = _KEY.findall(text)[-1:]
        start = self._keys.index(last[0]) + 1 if last and last[0] in self._keys else 0
        return chain(self._keys[start:], self._keys[:start])

    def _take(self, piece: bytes) -> bool:
        """Advance the matcher over all of `piece`, or over none of it."""
        for taken, byte in enumerate(piece):
            token = self._spelling.byte_tokens[byte]
            if token < 0 or not self._matcher.accept(token):
                self._matcher.rollback(taken)
                return False
        return bool(piece)


def _usual_spacing(text: bytes, closing: bool) -> bytes | None:
    """The white space that should follow `text`, a piece of JSON, or None if it does not show."""
    mark, line = text[-1:], text[text.rfind(b"\n") + 1 :]
    if mark.isspace():
        return b" " * (line.isspace() and len(line) % 2)  # indentations are even
    if mark == b":":
        return [b" ", *_SPACING[mark].findall(text)][-1]
    opening, between = (_SPACING[each].findall(text) for each in (b"{", b","))
    if not opening and not between:
        return None
    if b"\n" not in (between or opening)[-1]:
        return {b",": [b" ", *between][-1], b"{": b"".join(opening[-1:])}.get(mark, b"")
    indent = line[: len(line) - len(line.lstrip())]
    step = min(opening or between, key=len).lstrip(b"\r\n")
    if closing:
        return b"\n" + indent.removesuffix(step)
    return {b",": b"\n" + indent, b"{": b"\n" + indent + step}.get(mark, b"")
