"""OpenAI's requests, and what they mean to the engine. A field not named here is refused."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine.errors import InvalidRequest
from engine.params import SamplingParams
from engine.text.intake import Prompt

Zero = Annotated[float, Meta(ge=0, le=0)]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class Request(SamplingParams, frozen=True, kw_only=True):
    """The engine's own parameters have OpenAI's names, or vLLM's."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    # Accepted only where they change nothing.
    n: Literal[1] = 1
    presence_penalty: Zero = 0
    frequency_penalty: Zero = 0

    def params(self) -> SamplingParams:
        return SamplingParams(**{n: getattr(self, n) for n in SamplingParams.__struct_fields__})


class CompletionRequest(Request, frozen=True, kw_only=True):
    prompt: str | list[int]
    max_tokens: Annotated[int, Meta(ge=1)] | None = 16
    logprobs: Annotated[int, Meta(ge=0, le=1)] | None = None
    echo: bool = False

    def engine_prompt(self) -> Prompt:
        if self.echo:
            raise InvalidRequest("echo is not supported", "echo")
        return self.prompt

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def for_template(self) -> dict[str, Any]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatRequest(Request, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Literal[0] = 0

    def engine_prompt(self) -> Prompt:
        return [message.for_template() for message in self.messages]

    def params(self) -> SamplingParams:
        limit = self.max_completion_tokens or self.max_tokens
        return msgspec.structs.replace(super().params(), max_tokens=limit)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs
