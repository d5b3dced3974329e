"""What a caller gets back."""

import math
from collections.abc import Iterable
from typing import Literal

import msgspec

from engine.protocol.chat import ToolCall, merge_calls
from engine.protocol.speech import WindowFindings
from tiers.pages import MissReason

FinishReason = Literal["stop", "length", "tool_calls"]


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens_by_tier: dict[str, int]
    cache_miss_reason: MissReason | None
    """Why reuse ended where it did. None if all that could be reused was."""
    cache_miss_token: int | None = None
    """The index of the first token of the prompt that left what was cached."""
    cache_miss_message: int | None = None
    """In a chat, the index of the message that has that token."""

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_tokens_by_tier.values())


class Logprob(msgspec.Struct, frozen=True, gc=False):
    """One token's logprob, and those of the likeliest tokens in its place, likeliest first."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]] = []


class Delta(msgspec.Struct, frozen=True, kw_only=True):
    """A piece of one choice, or all of it. The last piece has a `finish_reason` and `usage`."""

    index: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    token_ids: list[int] = []
    logprobs: list[Logprob] = []
    """The logprob of each token, if logprobs were asked for."""
    prompt_logprobs: list[Logprob] = []
    """With the first piece: one for each token of the prompt but the first."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or the end token that ended the reply."""
    usage: Usage | None = None
    weights_version: str = ""
    """The label of the update that brought the weights, or else the start of their digest."""
    routed_experts: list[list[list[int]]] = []
    """Expert ids by token and layer: for the prompt's tokens, then the reply's except its last."""


class Pooled(Delta, frozen=True, kw_only=True):
    """The one delta of a request to embed or score."""

    pooled: list[float]
    """The prompt's last state, or its scores."""


class DecodedWindow(Delta, frozen=True, kw_only=True):
    """The one delta of a request to decode a window of speech."""

    findings: WindowFindings


class Ranked(msgspec.Struct, frozen=True):
    """A document's place in the list that was given, and its relevance to the query."""

    index: int
    score: float


def best_first(scores: Iterable[float], top_n: int | None) -> list[Ranked]:
    ranked = (Ranked(index, score) for index, score in enumerate(scores))
    return sorted(ranked, key=lambda one: -one.score)[: top_n or None]


def join_choices(deltas: list[Delta]) -> list[Delta]:
    """One delta for each choice among `deltas`, in order of index."""
    if len(deltas) == 1:
        return [_join(deltas)]
    pieces: dict[int, list[Delta]] = {}
    for delta in deltas:
        pieces.setdefault(delta.index, []).append(delta)
    return [_join(pieces[index]) for index in sorted(pieces)]


def likeliest_first(choices: Iterable[Delta]) -> list[Delta]:
    """Sort complete choices by their mean logprob, highest first."""

    def mean(choice: Delta) -> float:
        return sum(entry.logprob for entry in choice.logprobs) / max(len(choice.logprobs), 1)

    return sorted(choices, key=mean, reverse=True)


def unit_length(values: list[float]) -> list[float]:
    length = math.hypot(*values) or 1.0
    return [value / length for value in values]


def _join(pieces: list[Delta]) -> Delta:
    if len(pieces) == 1 and not pieces[0].tool_calls:
        return pieces[0]
    return msgspec.structs.replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=merge_calls(call for piece in pieces for call in piece.tool_calls),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=[entry for piece in pieces for entry in piece.logprobs],
        prompt_logprobs=pieces[0].prompt_logprobs,
        routed_experts=[token for piece in pieces for token in piece.routed_experts],
    )
