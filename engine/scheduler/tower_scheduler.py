"""Asking the vision or audio tower for embeddings, and keeping them until a chunk takes them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from engine.protocol.chunk import Chunk
from engine.protocol.core_request import Media
from engine.protocol.towers import Embedded, TowerInput, TowerPlan, TowerResult, embedded_within
from engine.scheduler.sequence import Sequence

_SHORTEST_TURN = 0.01  # seconds, which also serve until a prefill has been timed


@dataclass(slots=True)
class _Progress:
    """One sequence's."""

    embedded: list[Embedded] = field(default_factory=list)
    ready_to: int = 0
    """Each image or audio token before this position is computed, or in `embedded`."""
    asked_to: int = 0
    pending: set[int] = field(default_factory=set)


class TowerScheduler:
    """Only tokens that are still to be computed are asked for, so a cache hit needs no tower.

    A request asks for `token_budget` tokens at a time, or one run, and only while it holds fewer
    than that. So requests take turns, and a long clip is never in memory all at once.
    """

    def __init__(self, token_budget: int) -> None:
        self._token_budget = token_budget
        self._of: dict[Sequence, _Progress] = {}
        self._in_flight: dict[int, Sequence] = {}
        self._cancelled: list[int] = []
        self._numbers = count()

    @property
    def idle(self) -> bool:
        return not self._in_flight

    def plan(self, prefilling: Iterable[Sequence], token_seconds: float) -> TowerPlan | None:
        """A turn lasts half as long as a full step, at `token_seconds` a token."""
        inputs = [
            each
            for sequence in prefilling
            if sequence.core_request.media and not sequence.waiting_for_fetch
            for each in self._ask(sequence)
        ]
        if not (inputs or self._cancelled):
            return None
        cancelled, self._cancelled = self._cancelled, []
        turn = max(_SHORTEST_TURN, token_seconds * self._token_budget / 2)
        return TowerPlan(inputs, cancelled, turn)

    def on_result(self, result: TowerResult) -> Sequence | None:
        """Returns the sequence that waited for it, unless that has left."""
        sequence = self._in_flight.pop(result.number)
        if (own := self._of.get(sequence)) is None or result.number not in own.pending:
            return None
        own.pending.remove(result.number)
        own.embedded += result.embedded
        if not own.pending:
            own.ready_to = own.asked_to
        return sequence

    def can_go_on(self, sequence: Sequence) -> bool:
        return self.fit_chunk(sequence, 1) > 0

    def fit_chunk(self, sequence: Sequence, num_tokens: int) -> int:
        """A chunk ends before the first token whose embedding has not come."""
        for _, _, start in self._missing(sequence) if sequence.core_request.media else ():
            return min(num_tokens, start - sequence.num_computed_tokens)
        return num_tokens

    def on_scheduled(self, sequence: Sequence, chunk: Chunk) -> None:
        if own := self._of.get(sequence):
            end = chunk.start + len(chunk.tokens)
            chunk.embedded = embedded_within(own.embedded, chunk.start, end)
            own.embedded = embedded_within(own.embedded, end, len(sequence.tokens))

    def free(self, sequence: Sequence) -> None:
        if own := self._of.pop(sequence, None):
            self._cancelled += own.pending

    def _ask(self, sequence: Sequence) -> list[TowerInput]:
        own, request = self._of.setdefault(sequence, _Progress()), sequence.core_request
        if own.pending or sum(part.count for part in own.embedded) >= self._token_budget:
            return []
        inputs: list[TowerInput] = []
        budget, seed = self._token_budget, None if sequence.cacheable else request.seed
        for media, run, start in self._missing(sequence):
            end = sum(media.spans[run])
            if inputs and end - start > budget:
                break
            if not inputs or inputs[-1].media is not media:
                number = next(self._numbers)
                inputs.append(TowerInput(number, media, [], start, request.cache_salt, seed))
                own.pending.add(number)
                self._in_flight[number] = sequence
            inputs[-1].runs.append(run)
            own.asked_to, budget = end, budget - (end - start)
        return inputs

    def _missing(self, sequence: Sequence) -> Iterator[tuple[Media, int, int]]:
        """Each run that lacks embeddings, and the first position in it that does."""
        own = self._of.get(sequence)
        position = max(sequence.num_computed_tokens, own.ready_to if own else 0)
        for media in sequence.core_request.media:
            for run, (start, length) in enumerate(media.spans if media.needs_tower else ()):
                if start + length > position:
                    yield media, run, max(start, position)
