"""Eviction scores for one tier: the page with the lowest is evicted first.

A page's score is the time of its last use, as in LRU, plus a bonus for its class. This module
sorts pages into classes. `lifetimes` learns the bonus of each class.
"""

import math
from collections.abc import Sequence
from itertools import chain, groupby, repeat

from tiers.policy.classes import NO_HINTS, Kind, ReuseHints, classify
from tiers.policy.clock import MAX_BONUS, STEP, ScoreClock
from tiers.policy.hazards import HORIZON, TICKS_PER_TURNOVER
from tiers.policy.history import MAX_TURN, History, LastUse
from tiers.policy.lifetimes import Lifetimes

__all__ = ["MAX_BONUS", "STEP", "EvictionScorer"]

# A larger tier is sampled at every nth page of each prompt, which bounds the history.
_MAX_SAMPLED_PAGES = 4096


class EvictionScorer:
    """Gives each page of one tier a score, in seconds. Several processes use a `shared` tier."""

    def __init__(self, capacity: int, shared: bool = False) -> None:
        self.prompts = 0
        """How many have been scored, which is also the number of the latest."""
        self._capacity = max(capacity, 1)
        self._stride = math.ceil(self._capacity / _MAX_SAMPLED_PAGES)
        self._sampled_capacity = self._capacity // self._stride
        self._lifetimes = Lifetimes(self._sampled_capacity)
        self._clock = ScoreClock(self._lifetimes.revise(), shared)
        self._history = History(self._sampled_capacity)
        self._lru_max_age = HORIZON
        self._lru_misses = 0.0
        self._growths = 0
        self._mean_growth = 0.0

    def score(self, keys: Sequence[bytes], now: float, hints: ReuseHints = NO_HINTS) -> list[float]:
        """Note that a prompt with these pages has arrived, and return the score of each."""
        self.prompts += 1
        time = self._clock.advance(now, len(keys))
        samples = self._sample(keys)
        last_uses = self._history.get(samples, self._lifetimes.ticks)
        ends_new = last_uses[-1:] == [None]
        uses = self._record(last_uses, hints)
        self._history.put(samples, uses)
        runs = [(self._clock.grant(use.page_class), pages * self._stride) for use, pages in uses]

        # The pages after the last one sampled go with it if it is new. Otherwise they may be a
        # one-off question under a popular prefix, and earn nothing from it.
        if rest := len(keys) - len(samples) * self._stride:
            bonus = runs[-1][0] if runs else math.inf
            if not ends_new:
                kind = _hinted_kind(hints, is_marked=hints.marked_pages > len(keys) - rest)
                bonus = min(bonus, self._clock.grant(classify(kind, True, 0, 0)) if kind else 0.0)
            runs.append((bonus, rest))

        self._learn()
        # Work back from the end, because a page is worth at least as much as any that needs it.
        bonuses, bonus = list[float](), -math.inf
        for own, pages in reversed(runs):
            bonus = max(bonus, own)
            bonuses += [bonus] * pages
        return [time + bonus - STEP * depth for depth, bonus in enumerate(reversed(bonuses))]

    def rescore(self, prompt: int, keys: Sequence[bytes], kind: Kind, now: float) -> list[float]:
        """Move an earlier prompt's pages to `kind`, and return new scores for the last of `keys`.

        `keys` may go on into its reply. Pages that other prompts share are left as they are. So is
        a conversation that has never called a tool, if `kind` is AGENT.
        """
        samples = self._sample(keys)
        uses = self._history.get(samples, self._lifetimes.ticks)
        while uses and uses[-1] is None:
            uses.pop()
        start, own = len(uses), list[tuple[LastUse, int]]()
        for last, run in groupby(reversed(uses)):
            if not last or last.prompt != prompt or last.kind == Kind.SHARED:
                break
            own.append((last, pages := len(list(run))))
            start -= pages
        if kind == Kind.AGENT and not any(last.kind == kind for last, _ in own):
            return []
        if not own and uses and uses[-1] and uses[-1].prompt != prompt:
            return []

        tick, moved = self._lifetimes.ticks, list[tuple[LastUse, int]]()
        page_class = classify(kind, False, own[0][0].turn if own else 0, 0)
        for last, pages in own:
            use = last._replace(tick=tick, page_class=page_class)
            self._lifetimes.withdraw(last.run(pages), tick - last.tick)
            self._lifetimes.record_use(use.run(pages))
            moved.append((use, pages))
        self._history.put(samples[start : len(uses)], moved[::-1])
        score = self._clock.advance(now, len(keys)) + self._clock.grant(page_class)
        return [score - STEP * depth for depth in range(start * self._stride, len(keys))]

    def _sample(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        return keys[self._stride - 1 : self._capacity : self._stride]

    def _record(
        self, last_uses: list[LastUse | None], hints: ReuseHints
    ) -> list[tuple[LastUse, int]]:
        """Learn from a prompt's pages, and return the new use and length of each run of them."""
        if not last_uses:
            return []
        marks = chain(repeat(True, hints.marked_pages // self._stride), repeat(False))
        growth = self._growth_bucket(last_uses.count(None))
        tick = self._lifetimes.ticks
        runs = []
        start, turn, uses_tools = 0, 0, False
        for (last, is_marked), run in groupby(zip(last_uses, marks, strict=False)):
            pages = len(list(run))
            end = start + pages
            if last:
                turn = min(last.turn + (last.kind != Kind.TOOL_CALL), MAX_TURN)
                uses_tools = last.kind in (Kind.AGENT, Kind.TOOL_CALL)
                self._lifetimes.record_reuse(last.run(pages), tick - last.tick)
            if not last or tick - last.tick >= self._lru_max_age:
                self._lru_misses += pages

            # To share less than half of a prompt, such as its system prompt, is to start another
            # conversation. Otherwise new pages inherit the turn of the prompt that they continue.
            if last and (last.kind == Kind.SHARED or 2 * end < last.prompt_samples):
                kind = Kind.SHARED
            else:
                kind = Kind.AGENT if uses_tools else _hinted_kind(hints, is_marked)
            page_class = classify(kind, not last, turn, growth)
            use = LastUse(self.prompts, len(last_uses), tick, page_class, turn)
            self._lifetimes.record_use(use.run(pages))
            runs.append((use, pages))
            if kind == Kind.SHARED:
                turn, uses_tools = 0, False
            start = end
        return runs

    def _growth_bucket(self, new_pages: int) -> int:
        growth = math.log2(1 + new_pages)
        self._growths += 1
        self._mean_growth += (growth - self._mean_growth) / min(self._growths, 256)
        return (growth > self._mean_growth) + (growth > self._mean_growth + 1)

    def _learn(self) -> None:
        """If a tick is due: age the history and revise the bonuses."""
        ticks, self._lru_misses = divmod(
            self._lru_misses, self._sampled_capacity / TICKS_PER_TURNOVER
        )
        if not ticks:
            return
        for _ in range(int(ticks)):
            self._lifetimes.tick()
        self._clock.tick(self._lifetimes.ticks)
        self._lru_max_age = self._lifetimes.lru_max_age()
        had_learned = self._lifetimes.has_learned
        extensions = self._lifetimes.revise()
        if had_learned and not self._lifetimes.has_learned:
            self._clock.skip_bonuses(due_by=math.inf)
        self._clock.set_extensions(extensions)


def _hinted_kind(hints: ReuseHints, is_marked: bool) -> Kind:
    if is_marked:
        return Kind.MARKED
    return Kind.ONE_OFF if hints.one_off else Kind.KEYED if hints.session else Kind.PLAIN
