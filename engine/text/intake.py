"""Checking a request and settling its every value, so that nothing in it can hurt the core."""

import secrets
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path

import msgspec

from engine.errors import InvalidRequest
from engine.messages import Ready, Submit
from engine.models.files import read_json
from engine.params import SamplingParams
from engine.text.codec import Codec, Messages
from engine.validation import checked

Prompt = str | Sequence[int] | Messages


def configured_end_tokens(folder: Path) -> set[int]:
    tokens: list[object] = []
    for name in ("config.json", "generation_config.json"):
        named = read_json(folder / name, required=False).get("eos_token_id")
        tokens.extend(named if isinstance(named, list) else [named])
    return {token for token in tokens if isinstance(token, int) and token >= 0}


class Intake:
    def __init__(self, codec: Codec, end_tokens: set[int], core: Ready) -> None:
        self._codec = codec
        self._end_tokens = end_tokens | codec.end_tokens
        self._core = core

    def prepare(self, request: int, prompt: Prompt, params: SamplingParams) -> Submit:
        _check_unicode(params, "stop or cache_salt")
        params = checked(params, SamplingParams)
        tokens = self._tokenize(prompt)
        self._check_ids(tokens, "prompt")
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        room = self._room_after(tokens)
        ends = {*params.stop_token_ids, *(() if params.ignore_eos else self._end_tokens)}
        settled = msgspec.structs.replace(
            params,
            max_tokens=min(params.max_tokens or room, room),
            seed=(secrets.randbits(63) if params.seed is None else params.seed) % 2**63,
            stop=[params.stop] if isinstance(params.stop, str) else params.stop,
            stop_token_ids=sorted(ends),
        )
        return Submit(request, tokens, settled)

    def _tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
            raise InvalidRequest("a prompt is text, a list of token ids or of messages", "prompt")
        if not prompt:
            raise InvalidRequest("the prompt is empty", "prompt")
        if isinstance(prompt, str):
            _check_unicode(prompt, "prompt")
            return self._codec.encode(prompt)
        if messages := [item for item in prompt if isinstance(item, Mapping)]:
            _check_unicode(messages, "messages")
        if len(messages) == len(prompt):
            return self._codec.encode_chat(messages)
        tokens = [int(item) for item in prompt if isinstance(item, int | Integral)]
        if len(tokens) < len(prompt):
            raise InvalidRequest("a list must hold only token ids, or only messages", "prompt")
        return tokens

    def _check_ids(self, tokens: Sequence[int], param: str) -> None:
        size = self._core.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                message = f"{param}: token id {token} is outside the vocabulary of {size}"
                raise InvalidRequest(message, param)

    def _room_after(self, tokens: list[int]) -> int:
        if not tokens:
            raise InvalidRequest("the prompt is empty once tokenized", "prompt")
        context, pool = self._core.max_model_len, self._core.device_cache_tokens
        for limit, what in ((context, "the model's context"), (pool, "the device's page pool")):
            if len(tokens) >= limit:
                raise InvalidRequest(
                    f"the prompt is too long: it has {len(tokens)} tokens, "
                    f"and {what} holds {limit}, the reply included",
                    "prompt",
                    "context_length_exceeded",
                )
        return min(context, pool) - len(tokens)


def _check_unicode(value: object, param: str) -> None:
    try:
        msgspec.json.encode(value, enc_hook=str)
    except UnicodeEncodeError:
        raise InvalidRequest(f"{param}: the text has a lone surrogate", param) from None
