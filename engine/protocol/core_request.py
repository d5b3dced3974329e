"""A request as the core sees it."""

from typing import Literal

import msgspec

from engine.protocol.grammar import CompiledGrammar, Vocabulary
from engine.protocol.params import CacheHint, LogprobsMode, Retention
from engine.protocol.speech import SpeechWindow


class Adapter(msgspec.Struct, frozen=True):
    number: int
    """Never used twice, even for the same files."""
    folder: str
    digest: str = ""
    """Of its content, once a core has read it."""
    virtual_tokens: int = 0
    """Those of a prompt adapter. LoRA has none."""
    name: str = ""
    """For KV events. It never enters a key."""


class LogitsParams(msgspec.Struct, kw_only=True):
    """What is done to a request's logits beyond temperature, top-k and top-p."""

    logit_bias: dict[int, float] = {}
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    first_tokens: list[int] = []
    allowed_tokens: list[int] = []
    bad_words: list[list[int]] = []
    grammars: list[CompiledGrammar] = []
    """The reply follows one of these."""
    vocabulary: Vocabulary | None = None
    min_p: float = 0.0
    typical_p: float = 1.0
    top_logprobs: int | None = None
    """None leaves a token's logprob as the sampler gave it."""
    logprobs_mode: LogprobsMode = "raw_logprobs"

    @property
    def needs_mask(self) -> bool:
        """Whether the host must say at each step which tokens are allowed."""
        return bool(self.grammars or self.first_tokens or self.allowed_tokens or self.bad_words)


class Media(msgspec.Struct, frozen=True):
    """Something whose embeddings stand in for some of a prompt's tokens."""

    kind: Literal["image", "audio", "embeddings", "adapter"]
    digest: bytes
    """Of all that its embeddings depend on, apart from the weights."""
    spans: list[tuple[int, int]]
    """The first position and the count of each run of its tokens, in order."""
    data: bytes = b""
    grid: tuple[int, int] | None = None
    """An image's rows and columns of tokens, for a rope with several axes."""
    bidirectional: bool = False
    """The tokens of each span attend to each other in both directions."""

    @property
    def end(self) -> int:
        return sum(self.spans[-1])

    @property
    def needs_tower(self) -> bool:
        return self.kind in ("image", "audio")


class CoreRequest(msgspec.Struct, kw_only=True):
    """A request's parameters, checked, and with nothing left to a default."""

    max_tokens: int = 1
    end_tokens: list[int] = []
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    logits_params: LogitsParams | None = None
    prediction: list[int] = []
    """The reply that the caller expects, which serves as a draft."""
    prompt_logprobs: int | None = None
    priority: int = 0
    cache_salt: str | None = None
    cache_store: bool = True
    cache_retention: list[Retention] = []
    cache_session: bytes = b""
    """A digest of `prompt_cache_key`."""
    cache_marked_tokens: int = 0
    """How many tokens come before the last `cache_control`, or before `query_token_ids`."""
    cache_hint: CacheHint | None = None
    offers_tools: bool = False
    """If so, `ReplyEnded` follows its last output."""
    branch_points: list[int] = []
    """Positions in the prompt at which later prompts are likely to leave it."""
    media: list[Media] = []
    """In order of position."""
    adapter: Adapter | None = None
    weights: str = ""
    """The digest of the weights that must make the reply, if it matters."""
    pooled: bool = False
    """Report the prompt's embedding, or what a scoring head makes of its last state."""
    pools_all_tokens: bool = False
    """The embedding needs the final state of each token, which no page holds."""
    unpooled_tokens: int = 0
    """For an encoder, how many leading tokens the pooling leaves out."""
    second_segment: int = 0
    """For an encoder, the position from which tokens have type 1, or 0 if none has."""
    score_tokens: list[int] = []
    """With `pooled`, report the logits of these tokens."""
    routed_experts: bool = False
    for_peer: bool = False
    """Another replica is waiting for the prompt's pages."""
    speech: SpeechWindow | None = None
    short_rope: str = ""
    """The scheduler sets this to `ShortRope.identity` for as long as the sequence is that short."""

    @property
    def needs_mask(self) -> bool:
        return self.logits_params is not None and self.logits_params.needs_mask
