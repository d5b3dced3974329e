"""Both sides of a grammar in one process, and a model that picks any allowed token."""

import hashlib

import msgspec
import numpy as np

from engine.grammars.building import Builder
from engine.grammars.matching import Grammars
from engine.grammars.spec import CompiledGrammar, StructuredOutputs
from engine.grammars.tokens import Tokens


class Bench:
    def __init__(self, vocabulary):
        self.vocabulary = vocabulary
        self.builder = Builder(vocabulary)
        self.grammars = Grammars(vocabulary)
        self.texts = Tokens(vocabulary).info.decoded_vocab
        self._tokens = {text: token for token, text in enumerate(self.texts)}

    def compile(self, markers=(), **fields):
        source = msgspec.json.encode(StructuredOutputs(**fields))
        return CompiledGrammar(hashlib.sha256(source).digest(), self.builder.build(source), markers)

    def allowed(self, matcher):
        mask = np.full(-(-self.vocabulary.size // 32), -1, np.int32)
        matcher.fill(mask)
        bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
        return np.flatnonzero(bits[: self.vocabulary.size]).tolist()

    def after(self, compiled, text):
        """A matcher that has accepted `text`, or None."""
        matcher = self.grammars.matcher(compiled)
        fits = all(matcher.accept(self._tokens[bytes([byte])]) for byte in text.encode())
        return matcher if fits else None

    def matches(self, compiled, text):
        matcher = self.after(compiled, text)
        return matcher is not None and matcher.accept(self.vocabulary.end_tokens[0])

    def walk(self, compiled, random, limit=400):
        """A reply, or None if it did not end. It favours punctuation, where faults would lie."""
        matcher, reply = self.grammars.matcher(compiled), b""
        favourites = {self._tokens[bytes([byte])] for byte in b'"\\,]}ab09'}
        for _ in range(limit):
            allowed = self.allowed(matcher)
            favoured = [token for token in allowed if token in favourites]
            token = random.choice(favoured if favoured and random.random() < 0.5 else allowed)
            assert matcher.accept(token)
            if token in self.vocabulary.end_tokens:
                return reply.decode()
            reply += self.texts[token]
        return None
