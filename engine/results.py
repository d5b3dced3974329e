"""What a caller gets back."""

from typing import Literal

import msgspec

from tiers.pages import Miss

FinishReason = Literal["stop", "length"]


class Usage(msgspec.Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens_by_tier: dict[str, int]
    cache_miss_reason: Miss | None
    """Why reuse ended where it did. None if all that could be reused was."""

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_tokens_by_tier.values())


class Delta(msgspec.Struct, frozen=True):
    """A piece of a reply, or all of it. The last piece has a `finish_reason` and `usage`."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    """One for each token, under the model's own distribution."""
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


def join(deltas: list[Delta]) -> Delta:
    return Delta(
        "".join(delta.text for delta in deltas),
        [token for delta in deltas for token in delta.token_ids],
        [logprob for delta in deltas for logprob in delta.logprobs],
        deltas[-1].finish_reason,
        deltas[-1].usage,
    )
