"""What a caller asks for."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from engine.protocol.grammar import StructuredOutputs
from engine.validation import check_unicode, checked

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits"]
CacheHint = Literal["one_off", "compacted"]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
TokenCount = Annotated[int, Meta(ge=0, le=2**31 - 1)]
StopString = Annotated[str, Meta(max_length=1024)]


class Retention(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Keep some of a request's pages ahead of others for a while.

    A page is of no use without those before it, so they are kept at least as well.
    """

    priority: Annotated[int, Meta(ge=1, le=100)] = 50
    seconds: Annotated[float, Meta(gt=0, le=24 * 3600)] = 300
    end: TokenCount | None = None
    """The range is the prompt up to this token. None is the whole prompt."""
    output: bool = False
    """The range is the prompt and the reply."""


class PredictedText(msgspec.Struct, frozen=True, kw_only=True):
    type: Literal["text"] = "text"
    text: str


class Prediction(msgspec.Struct, frozen=True, kw_only=True):
    """OpenAI's predicted output."""

    type: Literal["content"] = "content"
    content: str | Sequence[PredictedText]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to continue a prompt. Values are checked when a request is made.

    A sampling value left as None comes from the model's generation config, or else is neutral.
    """

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    """The number of choices. They share the prompt's pages."""
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """0 is greedy."""
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    """0 and -1 keep every token."""
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    typical_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    """Scales the logits of tokens in the prompt or the reply."""
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Mapping[TokenCount, Annotated[float, Meta(ge=-100, le=100)]] = {}

    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    """None, or more than fits, runs to the end of the context."""
    min_tokens: TokenCount = 0
    stop: StopString | Annotated[Sequence[StopString], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[Sequence[TokenCount], Meta(max_length=1024)] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    structured_outputs: StructuredOutputs | None = None
    allowed_token_ids: Annotated[Sequence[TokenCount], Meta(min_length=1)] | None = None
    """If given, the reply holds no other tokens. It can end early only if an end token is here."""
    bad_words: Annotated[Sequence[StopString], Meta(max_length=1024)] = ()
    """The reply never completes the tokens of one of these, with or without a space before it."""
    first_token_ids: Sequence[TokenCount] = ()
    """If given, the reply starts with one of these."""
    token_healing: bool = False
    """Take back the prompt's last token, and start the reply with one that begins as it did."""
    prediction: Prediction | None = None
    """The reply that is expected, such as a file before an edit. It changes only the speed."""

    logprobs: TopCount | None = None
    """Give each token's logprob, and this many of the likeliest tokens beside it."""
    prompt_logprobs: TopCount | None = None
    """The same for the prompt, which is then computed whether or not it is cached."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    return_routed_experts: bool = False
    """Give the experts that each token went to, those of a cached prompt included."""

    adapter: str | None = None
    """The name of a loaded LoRA or prompt adapter."""

    add_special_tokens: bool = True
    """Whether a text prompt gets the tokens that the model expects around it, such as BOS."""
    prompt_name: Annotated[str, Meta(max_length=1024)] | None = None
    """To embed: which of the checkpoint's own prompts goes before the text."""
    query_token_ids: Sequence[TokenCount] = ()
    """A question that is appended to the prompt, which is then a context that will be reused."""
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    """Cut a longer prompt to this many tokens. -1 is as many as leave room for the reply."""
    truncate_from: Literal["head", "center"] = "head"

    priority: Annotated[int, Meta(ge=-(10**6), le=10**6)] = 0
    """Lower goes sooner."""
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    """Pages are shared only between requests with the same salt."""
    cache_store: bool = True
    """False reuses what is cached, and leaves nothing of this request in any tier."""
    cache_retention: Annotated[Sequence[Retention], Meta(max_length=16)] = ()
    prompt_cache_key: str | None = None
    """Names a conversation, or another prefix that will be reused. It only guides eviction."""
    cache_hint: CacheHint | None = None
    """The prompt will not be sent again, or it replaces the last under its `prompt_cache_key`."""


class Broadcast(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Tensors that a trainer will broadcast, in this order, as rank 0 of a group made for it."""

    init_method: Annotated[str, Meta(pattern=r"^(tcp://\S+:\d{1,5}|file:///.+)$")]
    """Where the group meets: at the trainer's `TCPStore`, or in a new file for a `FileStore`."""
    tensors: Annotated[Sequence[tuple[str, str, Sequence[TokenCount]]], Meta(min_length=1)]
    """The name, dtype and shape of each."""
    backend: Literal["gloo", "nccl"] = "gloo"
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 60.0


def checked_params(params: SamplingParams) -> SamplingParams:
    """With every value of its declared type and within its bounds. Raises InvalidRequest."""
    for name in ("stop", "cache_salt", "prompt_cache_key", "bad_words", "prediction"):
        check_unicode(getattr(params, name), name)
    return checked(params, SamplingParams)


def without_reply(params: SamplingParams | None) -> SamplingParams:
    """For one pass over the prompt, whatever reply `params` would have asked for."""
    return msgspec.structs.replace(params or SamplingParams(), max_tokens=0, min_tokens=0, n=1)


def is_set(params: SamplingParams, name: str) -> bool:
    """Whether that field asks for something: it is neither its default nor an empty list."""
    return getattr(params, name) not in (getattr(SamplingParams(), name), [])
