"""The route of the Responses API."""

import contextlib

from aiohttp import web

from engine import InvalidRequest
from engine.front import Front
from engine.text.job import Job
from server.openai.exchange import adapter_for, with_adapter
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
        job = await self._prepare(body)
        builder = ResponseBuilder(self._front, job.params.adapter or self._model, body, job)
        if not body.stream:
            return json_response(await builder.whole())
        events = EventStream(request, named=True)
        with contextlib.suppress(ConnectionResetError):
            await events.relay(builder.events(), builder.failure)
        return events.response

    async def _prepare(self, body: ResponseRequest) -> Job:
        adapter = adapter_for(self._front, body.model, self._model)
        chat, params = body.chat(), with_adapter(body.params(self._front.core.longest), adapter)
        try:
            return await self._front.prepare(chat, params)
        except InvalidRequest as error:
            raise body.reworded(error) from None
