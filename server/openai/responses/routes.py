"""The route of the Responses API."""

import contextlib

from aiohttp import web

from engine import InvalidRequest
from engine.front import Front
from engine.text.job import Job
from server.openai.exchange import check_model
from server.openai.responses.builder import ResponseBuilder
from server.openai.responses.requests import ResponseRequest, read_request
from server.wire import EventStream, decode_json, json_response


class Responses:
    def __init__(self, front: Front, model: str) -> None:
        self._front = front
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/responses", self.create)]

    async def create(self, request: web.Request) -> web.StreamResponse:
        body = read_request(decode_json(await request.read()))
        check_model(body.model, self._model)
        builder = ResponseBuilder(self._front, self._model, body, await self._prepare(body))
        if not body.stream:
            return json_response(await builder.whole())
        events = EventStream(request, named=True)
        with contextlib.suppress(ConnectionResetError):
            await events.relay(builder.events(), builder.failure)
        return events.response

    async def _prepare(self, body: ResponseRequest) -> Job:
        core = self._front.core
        chat, params = body.chat(), body.params(min(core.max_model_len, core.device_cache_tokens))
        try:
            return await self._front.prepare(chat, params)
        except InvalidRequest as error:
            raise body.reworded(error) from None
