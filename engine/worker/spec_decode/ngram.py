"""N-gram (prompt lookup) drafting: propose what followed an earlier match of the last tokens."""

import sys
from collections.abc import Sequence
from itertools import takewhile
from math import prod
from operator import eq

from engine.worker.spec_decode.proposer import AcceptanceRate, DraftContext, Proposer

_PRIOR_RATE = 0.15, 0.35, 0.5, 0.65, 0.8, 0.9
"""The chance that a match continues, if it is 1, 2, up to 4, 8 or 16 tokens long, or longer."""

_MAX_MATCH = 17
_WINDOW = 3 << 14  # tokens, which bounds the time that a search takes
_MAX_INCREMENTAL = 32
_END = "\0"  # of a text, which no token stands for

_HISTORY = 1 << 14  # tokens of a salt's earlier requests
_PROMPT_TAIL = 256  # the tokens that are kept of each prompt, beside its reply
_MAX_SALTS = 256


class NgramProposer(Proposer):
    """It searches a request's own tokens, and then those of earlier requests with its salt.

    It learns acceptance rates from every generated token, whether or not it drafted it.
    """

    drafts_ahead = True

    def __init__(self, priors: Sequence[float] = _PRIOR_RATE) -> None:
        self._rates = match_rates(priors)
        self._indexes: dict[DraftContext, NgramIndex] = {}
        self._histories: dict[str | None, str] = {}  # least recently added to first

    def acceptance_probs(self, seq: DraftContext, most: int) -> list[float]:
        if seq not in self._indexes:
            self._indexes[seq] = self._new_index(seq)
        index = self._indexes[seq]
        index.update(seq.tokens)
        skipped = index.expected_of(seq.in_flight)
        if (count := len(index.continuation(skipped + most))) <= skipped:
            return []
        rates = [float(rate) for rate in index.rates]
        probs = [rates[_bucket(index.length + ahead)] for ahead in range(count)]
        return [prod(probs[: skipped + 1]), *probs[skipped + 1 :]]

    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        drafts = {}
        for seq, count in counts.items():
            skipped = self._indexes[seq].expected_of(seq.in_flight)
            drafts[seq] = self._indexes[seq].continuation(skipped + count)[skipped:]
        return drafts

    def remove_request(self, seq: DraftContext) -> None:
        self._indexes.pop(seq, None)
        salt = seq.core_request.cache_salt
        if seq.cacheable and len(seq.tokens) > seq.num_prompt_tokens + 1:
            text = as_text(seq.tokens[max(0, seq.num_prompt_tokens - _PROMPT_TAIL) :][-_HISTORY:])
            self._histories[salt] = (self._histories.pop(salt, "") + _END + text)[-_HISTORY:]
            if len(self._histories) > _MAX_SALTS:
                del self._histories[next(iter(self._histories))]

    def clear(self) -> None:
        self._histories.clear()

    def _new_index(self, seq: DraftContext) -> "NgramIndex":
        earlier = self._histories.get(seq.core_request.cache_salt, "")
        return NgramIndex(match_rates(self._rates), earlier)


def match_rates(priors: Sequence[float | AcceptanceRate]) -> list[AcceptanceRate]:
    return [AcceptanceRate(prior) for prior in priors]


def as_text(tokens: Sequence[int]) -> str:
    """A character for each token. Python searches a string quickly with no index."""
    return "".join([chr(token % sys.maxunicode + 1) for token in tokens])


class NgramIndex:
    """The longest match of a sequence's suffix, in itself or in an `earlier` text.

    It searches again only when the match breaks.
    """

    def __init__(self, rates: list[AcceptanceRate], earlier: str) -> None:
        self.rates = rates
        self.length = 0
        self._end = 0
        self._text = earlier + _END
        self._num_tokens = 0

    def update(self, tokens: list[int]) -> None:
        news, known = as_text(tokens[self._num_tokens :]), self._num_tokens
        self._num_tokens = len(tokens)
        if not known or len(news) > _MAX_INCREMENTAL:
            self._text += news
            self._search()
            return
        for character in news:
            self._text += character
            hit = self.length > 0 and self._text[self._end] == character
            if self.length:
                self.rates[_bucket(self.length)].record(hit)
            if hit:
                self.length, self._end = self.length + 1, self._end + 1
            else:
                self._search()

    def continuation(self, count: int) -> list[int]:
        """Up to `count` tokens after the match. If they reach the sequence's end, they repeat."""
        rest = self._text[self._end : self._end + count] if self.length else ""
        return [ord(character) - 1 for character in (rest * count)[:count].partition(_END)[0]]

    def expected_of(self, drafts: list[int] | None) -> int:
        """How many tokens a step with these drafts gives if the match goes on."""
        if drafts is None:
            return 0
        return 1 + sum(takewhile(bool, map(eq, drafts, self.continuation(len(drafts)))))

    def _search(self) -> None:
        """Among matches of equal length, take the latest."""
        text, before = self._text, len(self._text) - 1
        self.length = 0
        while self.length < _MAX_MATCH:
            start = text.rfind(text[-self.length - 1 :], max(0, len(text) - _WINDOW), before)
            if start < 0:
                return
            self.length += 1
            self._end = before = start + self.length


def _bucket(length: int) -> int:
    return min((length - 1).bit_length(), len(_PRIOR_RATE) - 1)
