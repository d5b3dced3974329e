"""Deltas in OpenAI's shapes."""

from abc import ABC, abstractmethod
from itertools import chain

import msgspec

from engine import Delta, Logprob, ToolCall
from engine.frontend.processed_request import ProcessedRequest
from engine.frontend.tokenizer import Tokenizer
from server.http.responses import ascii_json, encoded_list
from server.protocols.adapter import Json
from server.protocols.openai.requests import CompletionRequest, Request

_LIGHT_TOKENS = 16


class ChoiceWriter(ABC):
    """Writes one choice: whole, or one piece after another."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, request: Request, processed: ProcessedRequest, tokenizer: Tokenizer, index: int
    ) -> None:
        self._request = request
        self._processed = processed
        self._tokenizer = tokenizer
        self._index = index
        self._first = True
        self._has_functions = bool(getattr(request, "functions", None))

    def is_heavy(self, delta: Delta) -> bool:
        """Whether writing it takes long enough to hold up other streams."""
        echoes = self._first and getattr(self._request, "echo", False)
        return echoes or len(delta.logprobs) + len(delta.prompt_logprobs) > _LIGHT_TOKENS

    def write(self, delta: Delta) -> Json:
        choice = {
            "index": self._index,
            **self._content(delta),
            "finish_reason": delta.finish_reason,
        }
        if self._has_functions and delta.finish_reason == "tool_calls":
            choice["finish_reason"] = "function_call"
        if self._request.return_token_ids:
            choice["token_ids"] = delta.token_ids
            choice["prompt_token_ids"] = self._processed.prompt if self._first else None
        if self._request.return_routed_experts:
            choice["routed_experts"] = delta.routed_experts
        if self._request.prompt_logprobs is not None and self._first:
            entries = chain([None], map(self._by_id, delta.prompt_logprobs))
            choice["prompt_logprobs"] = encoded_list(entries)
        self._first = False
        return choice

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    def _by_id(self, entry: Logprob) -> Json:
        """vLLM's shape."""
        return {
            str(token): {"logprob": logprob, "decoded_token": self._tokenizer.token_text(token)}
            for token, logprob in [(entry.token_id, entry.logprob), *entry.top]
        }


class CompletionChoiceWriter(ChoiceWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _request: CompletionRequest
    _offset = 0

    def _content(self, delta: Delta) -> Json:
        echoed = (
            self._processed.prompt + (self._processed.healed or [])
            if self._request.echo and self._first
            else []
        )
        text = self._tokenizer.decode(self._shown(echoed)) + delta.text if echoed else delta.text
        if self._request.top_count is None:
            return {"text": text, "logprobs": None}
        # Nothing comes before the prompt's first token, so it has no logprob.
        entries = [None, *delta.prompt_logprobs, *delta.logprobs] if echoed else [*delta.logprobs]
        tokens = echoed + delta.token_ids
        logprobs = {
            "tokens": [self._tokenizer.token_text(token) for token in tokens],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": encoded_list(entry and self._by_text(entry) for entry in entries),
            "text_offset": [self._advance(token) for token in tokens],
        }
        return {"text": text, "logprobs": logprobs}

    def _shown(self, tokens: list[int]) -> list[int]:
        hidden = self._tokenizer.special_tokens if self._request.skip_special_tokens else ()
        return [token for token in tokens if token not in hidden]

    def _advance(self, token: int) -> int:
        """Where a token starts in the text. A character counts where its first byte is."""
        offset = self._offset
        if self._shown([token]):
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))
        return offset

    def _by_text(self, entry: Logprob) -> dict[str, float]:
        """The alternatives and the token itself. Of tokens that read alike, the likeliest."""
        found: dict[str, float] = {}
        for token, logprob in [*entry.top, (entry.token_id, entry.logprob)]:
            found.setdefault(self._tokenizer.token_text(token), logprob)
        return found


class ChatChoiceWriter(ChoiceWriter):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta) -> Json:
        streamed = self._request.stream
        message: Json = {"role": "assistant"} if self._first else {}
        message["content"] = None if delta.tool_calls and not delta.text else delta.text
        if delta.reasoning:  # clients look under one name or the other
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        calls = [_call(call, streamed) for call in delta.tool_calls]
        if calls and self._has_functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        logprobs = None
        if self._request.top_count is not None:
            logprobs = {
                "content": [chat_logprob(self._tokenizer, entry) for entry in delta.logprobs]
            }
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


def chat_logprob(tokenizer: Tokenizer, entry: Logprob) -> msgspec.Raw:
    def describe(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    top = [describe(*alternative) for alternative in entry.top]
    return msgspec.Raw(ascii_json(describe(entry.token_id, entry.logprob) | {"top_logprobs": top}))


def _call(call: ToolCall, streamed: bool) -> Json:
    place = {"index": call.index} if streamed else {}
    if call.id is None:
        return place | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return place | {"id": call.id, "type": "function", "function": function}
