"""The eviction policy of all tiers, as a request passes through it: arrival, finish and outcome."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tiers.pages import Tier
from tiers.policy.classes import Kind, ReuseHints
from tiers.policy.scorer import EvictionScorer
from tiers.policy.sessions import Sessions

Scores = dict[Tier, list[float]]


class Rescored(NamedTuple):
    """New scores, which may be lower than the old. Each tier's are for the last of `keys`."""

    keys: Sequence[bytes]
    scores: Scores


class PromptScores(NamedTuple):
    prompt: int
    """Its number, by which the policy knows it later."""
    scores: Scores
    compacted: Rescored | None
    """The conversation that it replaces, if any."""


class EvictionPolicy:
    """`capacities` gives each tier's size in pages."""

    def __init__(self, capacities: Mapping[Tier, int]) -> None:
        self._scorers = {
            tier: EvictionScorer(n, shared=tier == "disk") for tier, n in capacities.items() if n
        }
        self._sessions = Sessions(max(capacities.get(tier, 0) for tier in ("device", "host")))
        self._prompts = 0

    def on_arrival(self, keys: Sequence[bytes], hints: ReuseHints, now: float) -> PromptScores:
        self._prompts += 1
        scores = {tier: scorer.score(keys, now, hints) for tier, scorer in self._scorers.items()}
        # After scoring, so that what the two prompts share belongs to the new one.
        old = self._sessions.replaced_by(keys, hints)
        compacted = self._rescore(old.prompt, old.keys, Kind.COMPACTED, now) if old else None
        return PromptScores(self._prompts, scores, compacted)

    def on_finished(self, prompt: int, keys: Sequence[bytes], hints: ReuseHints) -> None:
        """`keys` are those of the prompt and its reply."""
        self._sessions.record(prompt, keys, hints)

    def on_outcome(
        self, prompt: int, keys: Sequence[bytes], called_tool: bool, now: float
    ) -> Rescored:
        """The reply has been parsed. This need not be called if the request offered no tools."""
        return self._rescore(prompt, keys, Kind.TOOL_CALL if called_tool else Kind.AGENT, now)

    def _rescore(self, prompt: int, keys: Sequence[bytes], kind: Kind, now: float) -> Rescored:
        scorers = self._scorers.items()
        return Rescored(keys, {tier: s.rescore(prompt, keys, kind, now) for tier, s in scorers})
