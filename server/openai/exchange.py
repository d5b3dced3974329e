"""A chat or completion request and its reply, whatever carries them."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator

import msgspec

from engine.errors import InvalidRequest, UnknownModel
from engine.front import Front
from engine.params import SamplingParams
from engine.results import likeliest_first
from engine.text.job import Job
from server.openai.replies import ChatChoice, Choice, CompletionChoice, Json, usage
from server.openai.requests import ChatRequest, Request

_PLACEHOLDERS = (None, "tgi", "dummy")  # what TGI's clients send when they are given only a URL


def adapter_for(front: Front, asked: str | None, served: str, param: str = "model") -> str | None:
    """The adapter that a request's model names, or None for the base model."""
    if asked != served and asked in front.adapters.names:
        return asked
    if asked not in (served, *_PLACEHOLDERS):
        message = f"the model {asked!r} does not exist: this server has {served!r}"
        raise UnknownModel(message, param, "model_not_found")
    return None


def with_adapter(params: SamplingParams, adapter: str | None) -> SamplingParams:
    if adapter and params.adapter not in (None, adapter):
        raise InvalidRequest("model and adapter name different adapters", "adapter")
    return msgspec.structs.replace(params, adapter=adapter) if adapter else params


class Exchange:
    def __init__(self, front: Front, model: str, request: Request, jobs: list[Job]) -> None:
        self.jobs = jobs
        self._front = front
        self._request = request
        self._kind: type[Choice] = (
            ChatChoice if isinstance(request, ChatRequest) else CompletionChoice
        )
        self._choices = [
            self._kind(request, jobs[index // request.n], front.codec, index)
            for index in range(len(jobs) * request.n)
        ]
        identifier = f"{self._kind.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}

    @classmethod
    async def prepare(cls, front: Front, model: str, request: Request) -> "Exchange":
        """Raises InvalidRequest before anything has run."""
        params = with_adapter(request.params(), adapter_for(front, request.model, model))
        jobs = await asyncio.gather(
            *(
                front.prepare(prompt, params)
                for prompt in request.prompts(front.core.model.hidden_size)
            )
        )
        return cls(front, params.adapter or model, request, jobs)

    async def whole(self) -> Json:
        made, each = await self._front.generate(*self.jobs), self.jobs[0].params.n
        kept = made
        if self._request.chooses:
            groups = (likeliest_first(made[i : i + each]) for i in range(0, len(made), each))
            kept = [delta for group in groups for delta in group[: self._request.n]]
        choices = [choice.write(delta) for choice, delta in zip(self._choices, kept, strict=True)]
        body = {"object": self._kind.whole_object, "choices": choices, "usage": usage(made, each)}
        return self._head | {"system_fingerprint": made[0].weights_version} | body

    async def chunks(self) -> AsyncGenerator[Json, None]:
        head, ends = self._head | {"object": self._kind.chunk_object}, {}
        async with contextlib.aclosing(self._front.stream(*self.jobs)) as deltas:
            async for delta in deltas:
                ends[delta.index], head["system_fingerprint"] = delta, delta.weights_version
                yield head | {"choices": [self._choices[delta.index].write(delta)]}
        if self._request.stream_options and self._request.stream_options.include_usage:
            total = usage([ends[index] for index in sorted(ends)], self._request.n)
            yield head | {"choices": [], "usage": total}
