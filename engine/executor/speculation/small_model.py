"""Drafting with a small model of the same vocabulary."""

import time

from engine.executor.resident import Stage
from engine.executor.speculation.drafter import Text
from engine.executor.speculation.understudy import Round, Understudy
from engine.messages import Chunk
from engine.models.opening import Opened
from engine.recipe import Recipe
from engine.scheduler.chain import Chain

IN_STEP = 2
"""The most tokens that it owes after a step that it drafted for."""

_CATCHING_UP = 0.25
"""The most time that it spends on text that it has not seen, as a share of the model's own."""

_MOST_SAVED_SECONDS = 2.0


class ModelDrafter(Understudy):
    """It reads a text only once drafts are wanted, a piece at each step, and caches its pages."""

    def __init__(self, opened: Opened, stage: Stage) -> None:
        super().__init__(opened, stage)
        self._chains: dict[Text, Chain] = {}
        self._credit = 0.0

    async def draft(self, counts: dict[Text, int]) -> dict[Text, list[int]]:
        if not (round_ := self._first_round(counts)):
            return {}
        started = time.perf_counter()
        tokens = await self._sample(round_)
        if any(len(chunk.tokens) > IN_STEP for _, chunk in round_):
            self._credit -= time.perf_counter() - started
        for text, chunk in round_:
            self._advance(text, chunk.start + len(chunk.tokens))
        return await self._go_on(round_, tokens, counts)

    def observe(self, kept: list[tuple[Text, Chunk, int]], seconds: float) -> None:
        super().observe(kept, seconds)
        self._credit = min(self._credit + _CATCHING_UP * seconds, _MOST_SAVED_SECONDS)

    def forget(self, text: Text) -> None:
        super().forget(text)
        self._chains.pop(text, None)

    def clear(self) -> None:
        self._pool.clear()

    def _first_round(self, counts: dict[Text, int]) -> Round:
        """Each text's unread tokens, or as many as there is time for. The nearest go first."""
        for text in counts:
            self._find_pages(text)
        spare = self._limits.max_tokens - IN_STEP * self._limits.max_sequences
        spare, round_ = spare if self._credit > 0 else 0, Round()
        for text in sorted(counts, key=self._owed):
            owed, track = self._owed(text), self._tracks[text]
            count = owed if owed <= IN_STEP else min(owed, spare)
            if not (count and self._make_room(text, counts)):
                continue
            spare -= count if owed > IN_STEP else 0
            tokens = text.tokens[track.written : track.written + count]
            chunk = Chunk(0, track.written, tokens, track.pages, _alike(text.recipe), count == owed)
            round_.append((text, chunk))
        return sorted(round_, key=lambda entry: len(entry[1].tokens))

    def _owed(self, text: Text) -> int:
        return len(text.tokens) - self._tracks[text].written

    def _make_room(self, text: Text, counts: dict[Text, int]) -> bool:
        """For the whole text, if need be from those that are not drafted for just now."""
        idle = (track for other, track in self._tracks.items() if other not in counts)
        while not self._grow(self._tracks[text], len(text.tokens) + counts[text] - 1):
            if (track := next(idle, None)) is None:
                return False
            self._empty(track)
        return True

    def _find_pages(self, text: Text) -> None:
        track, size = self._tracks[text], self._limits.page_size
        first, last = track.written // size, (len(text.tokens) - 1) // size
        for index, key in enumerate(self._keys(text, last)[first:last], first):
            if (page := self._pool.find(key)) is None:
                return
            self._pool.hold([page])
            self._pool.promote(key, _rank(index))
            self._pool.release(track.pages[index : index + 1])
            track.pages[index : index + 1], track.written = [page], (index + 1) * size

    def _confirm(self, text: Text, hits: int) -> None:
        track = self._tracks[text]
        if track.drafts:  # the last of them was not read
            read = track.drafted_at + min(hits, len(track.drafts) - 1)
            self._advance(text, min(read, len(text.tokens) - 1))

    def _advance(self, text: Text, written: int) -> None:
        track, size = self._tracks[text], self._limits.page_size
        if text.recipe.cache_store:
            keys = self._keys(text, written // size)
            for index in range(track.written // size, written // size):
                self._pool.publish(track.pages[index], keys[index], _rank(index))
        track.written = written

    def _keys(self, text: Text, count: int) -> list[bytes]:
        if text not in self._chains:
            self._chains[text] = Chain(b"draft", text.recipe, self._limits.page_size)
        return self._chains[text].extend(text.tokens, count)


def _alike(recipe: Recipe) -> Recipe:
    """With the model's own draws, it picks the model's token wherever their odds are alike."""
    return Recipe(
        seed=recipe.seed, temperature=recipe.temperature, top_k=recipe.top_k, top_p=recipe.top_p
    )


def _rank(index: int) -> float:
    """Of pages that are as old as each other, a text's last goes first."""
    return time.time() - index / 1000
