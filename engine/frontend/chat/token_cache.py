"""Tokenizing only what is new in a prompt.

A tokenizer never looks across a control token, so a prompt is cut before each, and the tokens of
the segments are cached. The result is always that of tokenizing the whole.
"""

import hashlib
import threading
from array import array
from itertools import pairwise
from typing import NamedTuple

from engine.frontend.chat.control_tokens import ControlTokens
from engine.structured_output.cache import SizedCache

CACHE_BYTES = 64 << 20

_BYTES_PER_ENTRY = 320
# Room for far more than the device holds, since the lower tiers do hold more.
_BYTES_PER_DEVICE_TOKEN = 128


class CacheScope(NamedTuple):
    """A request's `cache_salt` and `cache_store`, which bind this cache as they do the pages."""

    salt: str | None = None
    store: bool = True


class TokenCache:
    """Holds token ids by a digest of the salt and the text. Safe to use from several threads."""

    def __init__(self, controls: ControlTokens, capacity: int = CACHE_BYTES) -> None:
        self._controls = controls
        self._capacity = capacity
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._segments: SizedCache[array[int]] = SizedCache(self._capacity)

    def fit(self, device_cache_tokens: int) -> None:
        """Shrink to suit a small server. To tokenize a prompt costs little beside its prefill."""
        self._capacity = min(self._capacity, _BYTES_PER_DEVICE_TOKEN * device_cache_tokens)
        self.clear()

    def encode(self, text: str, scope: CacheScope) -> list[int]:
        """The same tokens as `ControlTokens.encode` gives."""
        cuts = dict.fromkeys([0, *self._controls.boundaries(text), len(text)])
        segments = [text[start:end] for start, end in pairwise(cuts)]
        salt = hashlib.sha256(repr(scope.salt).encode()).digest()
        keys = [hashlib.sha256(salt + segment.encode()).digest() for segment in segments]
        with self._lock:
            found = {key: ids for key in keys if (ids := self._segments.get(key)) is not None}
        new = {
            key: array("I", self._controls.encode(segment))
            for key, segment in dict(zip(keys, segments, strict=True)).items()
            if key not in found
        }
        if scope.store:
            with self._lock:
                for key, ids in new.items():
                    self._segments.put(key, ids, _BYTES_PER_ENTRY + ids.itemsize * len(ids))
        found |= new
        return array("I", b"".join([found[key] for key in keys])).tolist()
