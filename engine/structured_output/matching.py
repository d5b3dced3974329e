"""The core's side: from compiled grammars to a matcher for one reply."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

from engine.protocol.grammar import CompiledGrammar, Vocabulary
from engine.structured_output.backend_guidance import GuidanceBackend
from engine.structured_output.cache import SizedCache
from engine.structured_output.guessing import Guesser, Spelling
from engine.structured_output.matcher import Matcher, UnionMatcher

CACHE_BYTES = 256 << 20


class Backend(Protocol):
    def load(self, compiled: CompiledGrammar) -> tuple[Any, int]:
        """Load the state that all matchers of a grammar share, and give its size in bytes."""

    def matcher(self, loaded: Any, compiled: CompiledGrammar) -> Matcher: ...


class Grammars:
    """Loads and caches compiled grammars, and makes matchers. Thread-safe, and a call may block."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._backends: dict[str, Backend] = {}
        self._cache: SizedCache[tuple[Backend, Any]] = SizedCache(CACHE_BYTES)
        self._lock = threading.Lock()
        # One load at a time in a backend, so that a burst of equal requests loads once.
        self._loading = {"guidance": threading.Lock(), "xgrammar": threading.Lock()}

    def matcher(self, alternatives: Sequence[CompiledGrammar]) -> Matcher:
        matchers = []
        for compiled in alternatives:
            backend, loaded = self._cached(compiled) or self._load(compiled)
            matchers.append(backend.matcher(loaded, compiled))
        return UnionMatcher(matchers) if matchers[1:] else matchers[0]

    def guesser(self, alternatives: Sequence[CompiledGrammar]) -> Guesser:
        keys = [key for compiled in alternatives for key in compiled.property_names]
        return Guesser(self.matcher(alternatives), self._spelling, keys)

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._vocabulary)

    def _cached(self, compiled: CompiledGrammar) -> tuple[Backend, Any] | None:
        with self._lock:
            return self._cache.get(compiled.key)

    def _load(self, compiled: CompiledGrammar) -> tuple[Backend, Any]:
        name = compiled.backend
        with self._loading[name]:
            if found := self._cached(compiled):
                return found
            backend = self._backends.get(name) or _open_backend(name, self._vocabulary)
            self._backends[name] = backend
            loaded, size = backend.load(compiled)
            with self._lock:
                self._cache.put(compiled.key, (backend, loaded), size)
            return backend, loaded


def _open_backend(name: str, vocabulary: Vocabulary) -> Backend:
    if name == "guidance":
        return GuidanceBackend(vocabulary)
    # Imported late, since it takes seconds.
    from engine.structured_output.backend_xgrammar import XgrammarBackend

    return XgrammarBackend(vocabulary)
