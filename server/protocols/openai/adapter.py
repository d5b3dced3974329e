"""The protocol adapter of OpenAI's chat and completion routes."""

import contextlib
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import replace

import msgspec

from engine import SamplingParams
from engine.errors import EngineError, InvalidRequest
from engine.frontend.frontend import Frontend
from engine.frontend.infill import infill_end_tokens, infill_prompt
from engine.frontend.processed_request import ProcessedRequest
from engine.frontend.prompts import Prompt
from engine.protocol.results import Delta, likeliest_first
from server.http.notices import note_unenforced
from server.http.responses import off_loop_if
from server.protocols.adapter import Json
from server.protocols.model_names import adapter_for, with_adapter
from server.protocols.openai.choices import ChatChoiceWriter, ChoiceWriter, CompletionChoiceWriter
from server.protocols.openai.errors import describe
from server.protocols.openai.requests import ChatRequest, CompletionRequest, Request, StreamOptions
from server.protocols.openai.usage import usage


class OpenAIAdapter:
    def __init__(
        self,
        frontend: Frontend,
        model: str,
        request: Request,
        requests: list[ProcessedRequest],
    ) -> None:
        self.requests = requests
        self._frontend = frontend
        self._request = request
        self._kind: type[ChoiceWriter] = (
            ChatChoiceWriter if isinstance(request, ChatRequest) else CompletionChoiceWriter
        )
        self._choices = [
            self._kind(request, requests[index // request.n], frontend.tokenizer, index)
            for index in range(len(requests) * request.n)
        ]
        identifier = f"{self._kind.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}

    @classmethod
    async def create(cls, frontend: Frontend, model: str, request: Request) -> "OpenAIAdapter":
        prompts, params = engine_inputs(frontend, model, request)
        try:
            requests = await frontend.preprocessor.process_all(prompts, params)
        except InvalidRequest as error:
            error.param = request.own_name(error.param)
            raise
        note_unenforced(requests[0])
        return cls(frontend, params.adapter or model, request, requests)

    async def response(self) -> Json:
        made, each = (
            await self._frontend.generate(*self.requests),
            self.requests[0].params.n,
        )
        kept = made
        if self._request.chooses:
            groups = (likeliest_first(made[i : i + each]) for i in range(0, len(made), each))
            kept = [delta for group in groups for delta in group[: self._request.n]]
        choices = [await _written(*pair) for pair in zip(self._choices, kept, strict=True)]
        body = {"object": self._kind.whole_object, "choices": choices, "usage": usage(made, each)}
        return self._head | {"system_fingerprint": made[0].weights_version} | body

    async def events(self) -> AsyncGenerator[Json, None]:
        head, ends = self._head | {"object": self._kind.chunk_object}, {}
        options = self._request.stream_options or StreamOptions()
        running = bool(options.continuous_usage_stats)
        requests = (replace(request, running_usage=running) for request in self.requests)
        async with contextlib.aclosing(self._frontend.stream(*requests)) as deltas:
            async for delta in deltas:
                ends[delta.index], head["system_fingerprint"] = delta, delta.weights_version
                choice = self._choices[delta.index]
                written = (
                    await _written(choice, delta) if choice.is_heavy(delta) else choice.write(delta)
                )
                chunk = head | {"choices": [written]}
                if running:
                    chunk["usage"] = usage([delta])
                yield chunk
        if options.include_usage:
            total = usage([ends[index] for index in sorted(ends)], self._request.n)
            yield head | {"choices": [], "usage": total}

    def error_event(self, error: EngineError) -> Json:
        return describe(error)


async def _written(choice: ChoiceWriter, delta: Delta) -> Json:
    return await off_loop_if(choice.is_heavy(delta), lambda: choice.write(delta))


def engine_inputs(
    frontend: Frontend, model: str, request: Request
) -> tuple[list[Prompt], SamplingParams]:
    params = with_adapter(request.params(), adapter_for(frontend, request.model, model))
    prompts = request.prompts(frontend.core.model.hidden_size)
    if not (isinstance(request, CompletionRequest) and request.suffix):
        return prompts, params
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if request.echo or len(texts) < len(prompts):
        raise InvalidRequest("suffix needs a prompt of text, and no echo", "suffix")
    ends = [*params.stop_token_ids, *infill_end_tokens(frontend.tokenizer)]
    prompts = [infill_prompt(frontend.tokenizer, text, request.suffix) for text in texts]
    return prompts, msgspec.structs.replace(params, stop_token_ids=ends)
