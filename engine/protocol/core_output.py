"""What the core sends back for one request after a step."""

import msgspec

from engine.protocol.results import FinishReason, Logprob
from engine.protocol.speech import WindowFindings
from tiers.pages import MissReason

NOT_FINITE = "the model's output is not finite: try a dtype of float32"


class CacheHit(msgspec.Struct, array_like=True):
    tokens_by_tier: dict[str, int]
    miss: MissReason | None
    miss_token: int | None = None
    """The position at which the prompt diverged from what was cached."""
    admitted_at: float = 0.0
    loaded_at: dict[str, float] = {}
    """The time of day at which each tier had given its last page."""


class ExtraOutput(msgspec.Struct, array_like=True):
    """What a request asked for besides tokens."""

    pooled: list[float] = []
    routed_experts: list[list[list[int]]] = []
    speech: WindowFindings | None = None


class Output(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    request_id: int
    tokens: list[Logprob]
    finish_reason: FinishReason | None = None
    cache_hit: CacheHit | None = None
    """Given with a request's first output, as are the prompt's logprobs."""
    prompt_logprobs: list[Logprob] = []
    error: str | None = None
    unavailable: bool = False
    """The error is the server's fault, so a retry may succeed."""
    extra: ExtraOutput | None = None
