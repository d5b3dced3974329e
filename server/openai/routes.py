"""OpenAI's routes."""

import contextlib
import time

from aiohttp import web

from engine.errors import EngineError
from engine.front import Front
from engine.messages import Submit
from server.openai.errors import UnknownModel, error_body, status_of
from server.openai.replies import ChatFormat, CompletionFormat, Format
from server.openai.requests import ChatRequest, CompletionRequest
from server.wire import EventStream, json_response, read_body


class OpenAI:
    def __init__(self, front: Front, model: str) -> None:
        self._front = front
        self._model = model
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self.chat),
            web.post("/v1/completions", self.completions),
            web.get("/v1/models", self.models),
            web.get("/v1/models/{name:.+}", self.model),
        ]

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, await read_body(request, ChatRequest), ChatFormat)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, CompletionRequest)
        return await self._answer(request, body, CompletionFormat)

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return json_response(self._card())

    def _card(self) -> dict[str, object]:
        return {
            "id": self._model,
            "object": "model",
            "created": self._created,
            "owned_by": "kvtier",
            "max_model_len": self._front.max_model_len,
        }

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            message = f"the model {name!r} does not exist: this server has {self._model!r}"
            raise UnknownModel(message, "model", "model_not_found")

    async def _answer(
        self, request: web.Request, body: ChatRequest | CompletionRequest, kind: type[Format]
    ) -> web.StreamResponse:
        self._check_model(body.model)
        submit = await self._front.prepare(body.engine_prompt(), body.params())
        form = kind(self._model, self._front.codec, body.wants_logprobs)
        if not body.stream:
            return json_response(form.whole(await self._front.generate(submit)))
        events = EventStream(request)
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        with contextlib.suppress(ConnectionResetError):
            await self._stream(events, submit, form, with_usage)
        return events.response

    async def _stream(
        self, events: EventStream, submit: Submit, form: Format, with_usage: bool
    ) -> None:
        try:
            async with contextlib.aclosing(self._front.stream(submit)) as deltas:
                async for delta in deltas:
                    await events.send(form.chunk(delta))
            if with_usage:
                await events.send(form.usage_chunk(delta))
        except EngineError as error:
            if not events.response.prepared:
                raise
            await events.send(error_body(status_of(error), str(error), error))
        await events.send_raw(b"[DONE]")
