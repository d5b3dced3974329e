"""Drafting what a grammar forces or makes likely, so that it costs no step of its own."""

from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from engine.structured_output.guessing import Guesser
from engine.worker.spec_decode.proposer import AcceptanceRate, DraftContext, Proposer

_PRIOR_RATE = 0.9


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

    @property
    def active(self) -> bool:
        """Whether any request has a grammar."""
        return bool(self._replies)

    def add_request(self, seq: DraftContext, guesser: Guesser) -> None:
        self._replies[seq] = _Reply(guesser, AcceptanceRate(self._rate))

    def remove_request(self, seq: DraftContext) -> None:
        self._replies.pop(seq, None)

    def acceptance_probs(self, seq: DraftContext, most: int) -> list[float]:
        if (reply := self._replies.get(seq)) is None:
            return []
        if reply.length != len(seq.tokens):
            outcome = seq.tokens[reply.length :]
            if tries := min(len(reply.guess), len(outcome)):
                hits = sum(takewhile(bool, map(eq, reply.guess, outcome)))
                reply.rate.record(hits, min(hits + 1, tries))
            reply.guess = reply.guesser.guess(seq.tokens[seq.num_prompt_tokens :])
            reply.length = len(seq.tokens)
        return [float(reply.rate)] * min(len(reply.guess), most)

    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        return {seq: self._replies[seq].guess[:count] for seq, count in counts.items()}
