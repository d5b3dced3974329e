"""Choosing the rank that attends for a request, under data-parallel attention."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from engine.protocol.messages import StepPlan, Submit
from engine.protocol.page_hashes import PageHashes
from tiers.keys import KEY_BYTES

_HELD_WEIGHT = 1 / 8  # a token of a running request is only read, but at every step


@dataclass(slots=True)
class _Request:
    rank: int
    num_tokens: int
    num_to_prefill: int


class Balancer:
    """A step lasts as long as its busiest rank's, so a request goes where the least work results.

    That is the prompt tokens that the rank would have left to compute, plus a share of those that
    it holds. A prefix counts as cached on a rank that was given it within its last `num_pages`.
    """

    def __init__(self, ranks: int, page_size: int, num_pages: int) -> None:
        self._page_size, self._num_pages = page_size, num_pages
        self._keys = [OrderedDict[bytes, None]() for _ in range(ranks)]
        self._requests: dict[int, _Request] = {}
        self._work = [0.0] * ranks
        self._in_turn = list(range(ranks))  # least recently chosen first, which breaks ties

    def assign(self, submit: Submit) -> int:
        tokens, size = submit.prompt + submit.output, self._page_size
        hashes = PageHashes(bytes(KEY_BYTES), submit.core_request, size)
        keys = hashes.extend(tokens, (len(tokens) - 1) // size)
        cached = (sum(1 for _ in takewhile(own.__contains__, keys)) for own in self._keys)
        missing = [len(tokens) - size * pages for pages in cached]
        rank = min(self._in_turn, key=lambda each: self._work[each] + missing[each])
        self._in_turn.sort(key=rank.__eq__)
        self._requests[submit.request_id] = _Request(rank, len(tokens), missing[rank])
        self._work[rank] += missing[rank] + _HELD_WEIGHT * len(tokens)
        self._remember(self._keys[rank], keys)
        return rank

    def on_planned(self, plan: StepPlan) -> None:
        for chunk in plan.chunks:
            if request := self._requests.get(chunk.request_id):
                left = max(0, request.num_tokens - chunk.start - len(chunk.tokens))
                self._work[request.rank] += left - request.num_to_prefill
                request.num_to_prefill = left

    def on_finished(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            if done := self._requests.pop(request_id, None):
                self._work[done.rank] -= done.num_to_prefill + _HELD_WEIGHT * done.num_tokens

    def _remember(self, known: OrderedDict[bytes, None], keys: list[bytes]) -> None:
        for key in reversed(keys):  # so that a prefix outlasts what follows it
            known[key] = None
            known.move_to_end(key)
        while len(known) > self._num_pages:
            known.popitem(last=False)
