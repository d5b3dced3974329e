"""Deltas in OpenAI's shapes."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from engine.results import Delta, Usage
from engine.text.codec import Codec

Json = dict[str, Any]


class Format(ABC):
    """Writes one reply, whole or in chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, codec: Codec, logprobs: bool) -> None:
        self._codec = codec
        self._logprobs = logprobs
        identifier = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}

    def whole(self, delta: Delta) -> Json:
        choices = [self._choice(delta, streamed=False)]
        return self._head | {
            "object": self.whole_object,
            "choices": choices,
            "usage": usage(delta.usage),
        }

    def chunk(self, delta: Delta) -> Json:
        choices = [self._choice(delta, streamed=True)]
        return self._head | {"object": self.chunk_object, "choices": choices}

    def usage_chunk(self, delta: Delta) -> Json:
        return self._head | {
            "object": self.chunk_object,
            "choices": [],
            "usage": usage(delta.usage),
        }

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        logprobs = self._logprobs_of(delta) if self._logprobs else None
        rest = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {"index": 0} | self._content(delta, streamed) | rest

    @abstractmethod
    def _content(self, delta: Delta, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs_of(self, delta: Delta) -> Json: ...


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs_of(self, delta: Delta) -> Json:
        tokens = [self._codec.decode([token]) for token in delta.token_ids]
        return {"tokens": tokens, "token_logprobs": delta.logprobs}


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _started = False

    def _content(self, delta: Delta, streamed: bool) -> Json:
        role = {} if self._started else {"role": "assistant"}
        self._started = True
        return {"delta" if streamed else "message": role | {"content": delta.text}}

    def _logprobs_of(self, delta: Delta) -> Json:
        return {
            "content": [
                {
                    "token": self._codec.decode([token]),
                    "logprob": logprob,
                    "bytes": None,
                    "top_logprobs": [],
                }
                for token, logprob in zip(delta.token_ids, delta.logprobs, strict=True)
            ]
        }


def usage(counts: Usage | None) -> Json | None:
    if counts is None:
        return None
    return {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.completion_tokens,
        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": counts.cached_tokens,
            "cached_tokens_by_tier": counts.cached_tokens_by_tier,
            "cache_miss_reason": counts.cache_miss_reason,
        },
    }
