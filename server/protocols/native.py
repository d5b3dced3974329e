"""The routes that carry `server.client.Client`'s requests, in the engine's own types."""

from typing import Any, Literal, cast

import msgspec
from aiohttp import web

from engine import Chat, EngineError, InvalidRequest, SamplingParams, TranscriptionParams
from engine.frontend.frontend import Frontend
from server.http.bodies import convert_body, decode_json, read_body
from server.http.forms import read_form, text_of
from server.http.notices import note_unenforced
from server.http.responses import EventStream, json_response
from server.protocols.model_names import adapter_for, with_adapter
from server.protocols.openai.errors import describe, status_of

TRANSCRIBE = "/native/transcribe"


class NativeRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A `Client`'s request. Each part is converted alone, so errors name `Engine`'s fields."""

    prompt: str | list[Any] | dict[str, Any]
    params: dict[str, Any] = {}
    pool: Literal["embed", "score", "rerank"] | None = None
    """In place of a stream, answer with one delta that has `pooled`, or with a ranking."""
    model: str | None = None
    documents: list[str] = []
    """To rerank, with the query in `prompt`."""
    top_n: int | None = None
    instruction: str | None = None


class TranscribeRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A multipart form."""

    file: bytes
    params: str = "{}"
    """`TranscriptionParams`, as JSON."""
    model: str | None = None


class NativeRoutes:
    def __init__(self, frontend: Frontend, model: str) -> None:
        self._frontend = frontend
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/native/generate", self.generate), web.post(TRANSCRIBE, self.transcribe)]

    async def generate(self, request: web.Request) -> web.StreamResponse:
        """Stream one event for each delta, or answer a pooling request with JSON."""
        body = await read_body(request, NativeRequest)
        prompt = convert_body(body.prompt, Chat) if isinstance(body.prompt, dict) else body.prompt
        params = convert_body(body.params, SamplingParams)
        params = with_adapter(params, adapter_for(self._frontend, body.model, self._model))
        if body.pool == "rerank":
            asked = body.documents, params, body.top_n, body.instruction
            return json_response(await self._frontend.rerank(cast(str, prompt), *asked))
        if body.pool:
            (result,) = await self._frontend.pool(body.pool, [prompt], params)
            return json_response(result)
        processed = await self._frontend.preprocessor.process(prompt, params)
        note_unenforced(processed)
        return await EventStream(request).relay(self._frontend.stream(processed), _error_event)

    async def transcribe(self, request: web.Request) -> web.Response:
        form = await read_form(request)
        if len(files := form.get("file", [])) != 1:
            raise InvalidRequest("the form must have one file", "file")
        fields = {name: text_of(form, name)[-1] for name in form if name != "file"}
        body = convert_body(fields | {"file": files[0]}, TranscribeRequest)
        adapter_for(self._frontend, body.model, self._model)
        params = convert_body(decode_json(body.params.encode()), TranscriptionParams)
        return json_response(await self._frontend.transcriber.transcribe(body.file, params))


def _error_event(error: EngineError) -> dict[str, Any]:
    return describe(error) | {"status": status_of(error)}
