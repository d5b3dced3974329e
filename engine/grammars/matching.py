"""Following a compiled grammar, token by token. Importing this imports torch."""

import threading
import time
import zlib

import numpy as np
import xgrammar

from engine.errors import EngineError
from engine.grammars.cache import SizedCache
from engine.grammars.spec import CompiledGrammar, Vocabulary
from engine.grammars.tokens import Tokens

CACHE_BYTES = 256 << 20
MAX_FILL_SECONDS = 1.0


class Grammars:
    """Safe to use from several threads. Building it and calling it may both block."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = Tokens(vocabulary)
        self._ends = np.zeros(-(-vocabulary.size // 32), np.int32)
        for token in self._tokens.ends:
            _allow(self._ends, token)
        self._cache: SizedCache[xgrammar.CompiledGrammar] = SizedCache(CACHE_BYTES)
        self._lock = threading.Lock()
        self._loading = threading.Lock()

    def matcher(self, compiled: CompiledGrammar) -> "Matcher":
        grammar = self._cached(compiled) or self._load(compiled)
        controls = self._tokens.controls
        markers = {controls[text]: text for text in compiled.markers if text in controls}
        return Matcher(xgrammar.GrammarMatcher(grammar), self._ends, markers)

    def _cached(self, compiled: CompiledGrammar) -> xgrammar.CompiledGrammar | None:
        with self._lock:
            return self._cache.get(compiled.key)

    def _load(self, compiled: CompiledGrammar) -> xgrammar.CompiledGrammar:
        with self._loading:  # one at a time, so that a burst of equal requests loads once
            if grammar := self._cached(compiled):
                return grammar
            text = zlib.decompress(compiled.data).decode()
            grammar = xgrammar.CompiledGrammar.deserialize_json(text, self._tokens.info)
            with self._lock:
                self._cache.put(compiled.key, grammar, grammar.memory_size_bytes)
            return grammar


class Matcher:
    """One reply's place in its grammar."""

    def __init__(
        self, matcher: xgrammar.GrammarMatcher, ends: np.ndarray, markers: dict[int, str]
    ) -> None:
        self._matcher = matcher
        self._ends = ends
        self._not_ends = ~ends
        self._markers = markers

    def accept(self, token: int) -> bool:
        """False, with nothing changed, if the grammar does not allow the token here."""
        if self._matcher.is_terminated():
            return False
        if marker := self._markers.get(token):
            return self._allows_marker(marker) and self._matcher.accept_string(marker)
        return self._matcher.accept_token(token)

    def undo(self, count: int) -> None:
        """Take back so many accepted tokens."""
        self._matcher.rollback(count)

    def fill(self, mask: np.ndarray) -> None:
        """Set the bit of each token that may come next. Raises EngineError to fail this reply."""
        if self._matcher.is_terminated():
            mask[:] = self._ends
            return
        started = time.thread_time()
        self._matcher.fill_next_token_bitmask(mask)
        if time.thread_time() - started > MAX_FILL_SECONDS:  # every other reply is waiting
            raise EngineError("the grammar is too ambiguous to follow")
        for token, marker in self._markers.items():
            if self._allows_marker(marker):
                _allow(mask, token)
        only_ends = not np.count_nonzero(mask & self._not_ends)
        if only_ends and not self._matcher.is_completed():
            raise EngineError("no token of this model can continue the grammar")

    def _allows_marker(self, marker: str) -> bool:
        """Where the grammar spells it out, and in free text, where it may open or close a tag.

        A JSON string would take the same characters in any order, but takes no control character.
        """
        return self._fits(marker) and (self._fits("\x01") or not self._fits(marker[::-1]))

    def _fits(self, text: str) -> bool:
        if fits := self._matcher.accept_string(text):
            self._matcher.rollback()
        return fits


def _allow(mask: np.ndarray, token: int) -> None:
    mask.view(np.uint32)[token // 32] |= 1 << token % 32
