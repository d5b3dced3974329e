"""Checking a request and settling its every value, so that nothing in it can hurt the core."""

import hashlib
import secrets
from collections.abc import Collection
from itertools import takewhile
from typing import Any

import msgspec

from engine.errors import InvalidRequest
from engine.frontend.adapter_registry import AdapterLease
from engine.frontend.block_diffusion import checked_for_diffusion, without_grammar
from engine.frontend.branch_points import branch_points
from engine.frontend.cache_breakpoint import marked_tokens
from engine.frontend.chat.template import ChatTemplate, RenderedChat
from engine.frontend.detokenizer import Detokenizer
from engine.frontend.generation_config import GenerationDefaults
from engine.frontend.limits import check_size
from engine.frontend.processed_request import ProcessedRequest
from engine.frontend.prompt_embeds import are_embeddings, as_media, read_embeddings
from engine.frontend.prompts import Prompt, are_ints, messages_of, tokenize, truncate
from engine.frontend.tokenizer import Tokenizer
from engine.protocol.chat import Chat
from engine.protocol.core_request import Adapter, CoreRequest, LogitsParams, Media
from engine.protocol.messages import Ready
from engine.protocol.model_info import StateSpec
from engine.protocol.params import SamplingParams, checked_params, is_set

_TOKEN_FIELDS = "stop_token_ids first_token_ids allowed_token_ids query_token_ids logit_bias"
_UNBOUNDED_FIELDS = (
    "structured_outputs logit_bias first_token_ids allowed_token_ids query_token_ids token_healing "
    "bad_words prediction"
)
_QUICK_TOKENS = 8192
_MAX_PREDICTED_CHARACTERS = 1 << 19


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        defaults: GenerationDefaults,
        core: Ready,
        page_size: int = 16,
    ) -> None:
        self.template = template
        self.end_tokens = {
            t for t in defaults.end_tokens | tokenizer.end_tokens if t < core.vocab_size
        }
        self._tokenizer = tokenizer
        self._sampling = defaults.sampling
        self._core = core
        self._page_size = page_size

    def process(
        self,
        prompt: Prompt,
        params: SamplingParams,
        lease: AdapterLease | None = None,
        pooled: bool = False,
    ) -> ProcessedRequest:
        """Tokenize and validate a request. Only its grammar is still to be compiled."""
        if diffusion := self._core.model.diffusion:
            params = checked_for_diffusion(checked_params(params), pooled)
        params, adapter = self._with_defaults(params), lease.adapter if lease else None
        self._check_model(params, pooled)
        embedding = self._core.model.embedding
        untruncated, chat, media = self._read(prompt, params)
        chat = without_grammar(chat) if chat and diffusion else chat
        virtual = adapter.virtual_tokens if adapter else 0
        tokens = truncate(untruncated, params, self._core.max_total_tokens - virtual)
        if chat and media and not self._core.model.supports_images:
            raise InvalidRequest(
                "this server takes no images: its start-up log says why", "messages"
            )
        if media:
            _refuse(params, "images, audio or embeddings", "token_healing", "prompt_logprobs")
            if len(tokens) < len(untruncated):
                _refuse(params, "images, audio or embeddings", "truncate_prompt_tokens")
        if adapter and virtual:
            _refuse(params, "a prompt adapter", "prompt_logprobs")
            media = _after_virtual_tokens(adapter, media)
        needs_room = params.max_tokens != 0 or diffusion is not None
        self._check_length(len(tokens) and len(tokens) + virtual, needs_room)
        if not chat or self._tokenizer.size > self._core.vocab_size:
            # After the length, as this holds the GIL for every token.
            self.check_ids(untruncated, "prompt")
        room = self._core.max_total_tokens - virtual - len(tokens)

        constrained = bool(chat.structured if chat else params.structured_outputs)
        if constrained:
            _refuse(
                params,
                "structured outputs or tools",
                "token_healing",
                "first_token_ids",
                "allowed_token_ids",
            )
        first_tokens, healed = list(params.first_token_ids), None
        if params.token_healing and (completions := self._completions_of_last(tokens)):
            _refuse(params, "token_healing", "first_token_ids", "prompt_logprobs")
            first_tokens, tokens, healed = completions, tokens[:-1], tokens[-1:]

        marked = self._marked(prompt, tokens, chat)
        branches = self._branch_points(prompt, tokens, chat)
        if params.query_token_ids:
            marked = max(0, len(tokens) - len(params.query_token_ids))
            branches = [marked]
        ends = self.end_tokens if constrained or not params.ignore_eos else set()
        core_request = CoreRequest(
            max_tokens=max(1, min(room if params.max_tokens is None else params.max_tokens, room)),
            end_tokens=sorted({*ends, *params.stop_token_ids}),
            top_p=max(params.top_p or 0, 1e-9),
            top_k=max(params.top_k or 0, 0),
            logits_params=_logits_params(
                params, first_tokens, self._bad_words(params), constrained
            ),
            prediction=self._prediction(params, room),
            cache_retention=list(params.cache_retention),
            cache_session=_digest(params.prompt_cache_key),
            cache_marked_tokens=marked and virtual + marked,
            cache_hint=params.cache_hint,
            offers_tools=bool(chat and chat.reply_format.tools.schemas),
            branch_points=[virtual + at for at in branches],
            media=media,
            adapter=adapter,
            pooled=pooled,
            pools_all_tokens=pooled and embedding.all_tokens,
            routed_experts=params.return_routed_experts,
            **_fields(params, "seed temperature prompt_logprobs priority cache_salt cache_store"),
        )
        padding = 0 if are_embeddings(prompt) else self._padding(tokens)
        return ProcessedRequest(tokens, params, core_request, chat, healed, lease, padding=padding)

    def check_size(self, prompt: Prompt, must_fit: bool) -> None:
        check_size(prompt, self._core.max_model_len, self._tokenizer, must_fit)

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        size = self._core.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                message = f"{param}: token id {token} is outside the vocabulary of {size}"
                raise InvalidRequest(message, param)

    def _read(
        self, prompt: Prompt, params: SamplingParams
    ) -> tuple[list[int], RenderedChat | None, list[Media]]:
        if are_embeddings(prompt):
            _refuse(params, "embeddings", "query_token_ids")
            rows = read_embeddings(prompt, self._core.model.hidden_size)
            return [0] * len(rows), None, as_media(rows, self._page_size)
        self.check_size(prompt, must_fit=params.truncate_prompt_tokens is None)
        tokens, chat = tokenize(prompt, params, self._tokenizer, self.template)
        if chat:
            _refuse(params, "messages", "query_token_ids")
            return tokens, chat, chat.media
        return tokens + list(params.query_token_ids), None, []

    def _branch_points(
        self, prompt: Prompt, tokens: list[int], chat: RenderedChat | None
    ) -> list[int]:
        if not (chat and isinstance(self._core.model.cache_group, StateSpec)):
            return []
        first = [image.spans[0][0] for image in chat.media[:1]]  # it may open the first message
        return first + branch_points(self._tokenizer, tokens, chat.text, messages_of(prompt))

    def _marked(self, prompt: Prompt, tokens: list[int], chat: RenderedChat | None) -> int:
        if not (chat and isinstance(prompt, Chat)):
            return 0
        return marked_tokens(self._tokenizer, tokens, chat.text, prompt.cache_breakpoint)

    def _check_model(self, params: SamplingParams, pooled: bool) -> None:
        model = self._core.model
        if model.task != "generate" and not pooled:
            raise InvalidRequest(f"this model can only {model.task}, not generate", "model")
        if pooled and model.embedding.refusal:
            raise InvalidRequest(f"this model cannot embed: {model.embedding.refusal}", "model")
        if params.prompt_name is not None:  # for an embedding, it has been applied
            raise InvalidRequest("prompt_name is only for embeddings", "prompt_name")
        if params.return_routed_experts and not model.has_experts:
            raise InvalidRequest("this model has no experts", "return_routed_experts")
        if params.return_routed_experts and model.pipelined:
            raise InvalidRequest("return_routed_experts needs a pp of 1", "return_routed_experts")

    def _prediction(self, params: SamplingParams, room: int) -> list[int]:
        """No more of it is read than could be replied."""
        if not params.prediction:
            return []
        text = params.prediction.text[: min(_MAX_PREDICTED_CHARACTERS, 8 * room)]
        return [t for t in self._tokenizer.encode(text, False) if t < self._core.vocab_size]

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        words = filter(None, (word.lstrip() for word in params.bad_words))
        spellings = (space + word for word in words for space in ("", " "))
        return [tokens for text in spellings if (tokens := self._tokenizer.encode(text, False))]

    def _padding(self, tokens: list[int]) -> int:
        """As in transformers, a score is of the last token that is not padding, or the first."""
        model = self._core.model
        if model.task != "score":
            return 0
        return sum(1 for _ in takewhile(lambda t: t == model.pad_token_id, reversed(tokens[1:])))

    def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        params = checked_params(params)
        for name in _TOKEN_FIELDS.split():
            self.check_ids(getattr(params, name) or (), name)
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            raise InvalidRequest("min_tokens is more than max_tokens", "min_tokens")
        return msgspec.structs.replace(
            params,
            seed=(secrets.randbits(63) if params.seed is None else params.seed) % 2**64,
            stop=list(filter(None, [params.stop] if isinstance(params.stop, str) else params.stop)),
            **{name: v for name, v in self._sampling.items() if getattr(params, name) is None},
        )

    def _check_length(self, length: int, room: bool) -> None:
        if not length:
            raise InvalidRequest("the prompt is empty", "prompt")
        context, pool = self._core.max_model_len, self._core.max_pool_tokens
        for limit, what in ((context, "the model's context"), (pool, "the device's page pool")):
            if length + room > limit:
                raise InvalidRequest(
                    f"the prompt is too long: it has {length} tokens, "
                    f"and {what} holds {limit}, the reply included",
                    "prompt",
                    "context_length_exceeded",
                )

    def _completions_of_last(self, tokens: list[int]) -> list[int]:
        """None, if the last token is the only one, a special one, or part of a character."""
        text = Detokenizer(self._tokenizer, tokens[:-1]).push(tokens[-1])
        if len(tokens) == 1 or not text or "\ufffd" in self._tokenizer.token_text(tokens[-1]):
            return []
        completions = self._tokenizer.tokens_starting_with(self._tokenizer.token_bytes(tokens[-1]))
        return [token for token in completions if token < self._core.vocab_size]


def is_quick(prompt: Prompt, params: SamplingParams) -> bool:
    """Whether `process` has only a short list of token ids to check, and so needs no thread."""
    if any(getattr(params, name) for name in _UNBOUNDED_FIELDS.split()):
        return False
    return isinstance(prompt, list) and len(prompt) <= _QUICK_TOKENS and are_ints(prompt)


def _after_virtual_tokens(adapter: Adapter, media: list[Media]) -> list[Media]:
    count = adapter.virtual_tokens
    moved = (
        msgspec.structs.replace(item, spans=[(start + count, n) for start, n in item.spans])
        for item in media
    )
    return [Media("adapter", adapter.digest.encode(), [(0, count)]), *moved]


def _logits_params(
    params: SamplingParams, first_tokens: list[int], bad_words: list[list[int]], constrained: bool
) -> LogitsParams | None:
    logits_params = LogitsParams(
        logit_bias=dict(params.logit_bias),
        first_tokens=first_tokens,
        allowed_tokens=list(params.allowed_token_ids or ()),
        bad_words=bad_words,
        **_fields(params, "repetition_penalty presence_penalty frequency_penalty"),
        **_fields(params, "min_tokens min_p typical_p"),
    )
    plain = logits_params == LogitsParams() and not constrained
    # The sampler's own logprob will do, if the logits were untouched and nothing more is wanted.
    if params.logprobs is None or (
        plain and (params.logprobs, params.logprobs_mode) == (0, "raw_logprobs")
    ):
        return None if plain else logits_params
    logits_params.top_logprobs, logits_params.logprobs_mode = params.logprobs, params.logprobs_mode
    return logits_params


def _fields(params: SamplingParams, names: str) -> dict[str, Any]:
    return {name: getattr(params, name) for name in names.split()}


def _digest(key: str | None) -> bytes:
    return hashlib.sha256(key.encode()).digest()[:16] if key else b""


def _refuse(params: SamplingParams, beside: str, *names: str) -> None:
    for name in names:
        if is_set(params, name):
            raise InvalidRequest(f"{name} cannot be used together with {beside}", name)
