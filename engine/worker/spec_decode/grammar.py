"""Drafting what a grammar forces or makes likely, so that it costs no step of its own."""

import time
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from engine.structured_output.guessing import Guesser
from engine.worker.spec_decode.proposer import AcceptanceRate, DraftContext, Proposer

_PRIOR_RATE = 0.9
_STEP_SECONDS = 0.002
"""The CPU time for all of a step's guesses, since every reply waits for them."""
_SLOW_SECONDS = 0.02
"""A grammar whose masks make one guess take this long gets no more."""


@dataclass
class _Reply:
    guesser: Guesser
    rate: AcceptanceRate
    guess: list[int] = field(default_factory=list)
    length: int = -1
    """That of the request's tokens when `guess` was made."""


class GrammarProposer(Proposer):
    def __init__(self) -> None:
        self._rate = AcceptanceRate(_PRIOR_RATE)
        self._replies: dict[DraftContext, _Reply] = {}
        self._seconds_left = _STEP_SECONDS

    @property
    def active(self) -> bool:
        """Whether a reply under a grammar has begun."""
        return any(len(seq.tokens) > seq.num_prompt_tokens for seq in self._replies)

    def add_request(self, seq: DraftContext, guesser: Guesser) -> None:
        self._replies[seq] = _Reply(guesser, AcceptanceRate(self._rate))

    def remove_request(self, seq: DraftContext) -> None:
        self._replies.pop(seq, None)

    def acceptance_probs(self, seq: DraftContext, most: int) -> list[float]:
        if (reply := self._replies.get(seq)) is None or len(seq.tokens) == seq.num_prompt_tokens:
            return []
        if reply.length != len(seq.tokens):
            self._score(seq, reply)
            self._guess(seq, reply)
        return [float(reply.rate)] * min(len(reply.guess), most)

    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        self._seconds_left = _STEP_SECONDS
        return {seq: self._replies[seq].guess[:count] for seq, count in counts.items()}

    def _score(self, seq: DraftContext, reply: _Reply) -> None:
        outcome = seq.tokens[reply.length :]
        if tries := min(len(reply.guess), len(outcome)):
            hits = sum(takewhile(bool, map(eq, reply.guess, outcome)))
            reply.rate.record(hits, min(hits + 1, tries))

    def _guess(self, seq: DraftContext, reply: _Reply) -> None:
        reply.guess, reply.length = [], len(seq.tokens)
        if self._seconds_left <= 0:
            return
        started, tokens = time.thread_time(), seq.tokens[seq.num_prompt_tokens :]
        guess = reply.guesser.guess(tokens, started + self._seconds_left)
        self._seconds_left -= (seconds := time.thread_time() - started)
        if seconds > _SLOW_SECONDS:
            del self._replies[seq]
        else:
            reply.guess = guess
