"""Routes that change the server's state. They exist only when an admin key is set."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from engine.errors import InvalidRequest
from engine.frontend.primary import PrimaryFrontend
from engine.protocol.params import Retention, without_reply
from server.http.bodies import NoFields, convert_body, read_command, read_with
from server.http.responses import json_response
from server.protocols.openai.adapter import engine_inputs
from server.protocols.openai.requests import ChatRequest, CompletionRequest, Request
from server.protocols.openai.usage import usage
from server.protocols.responses.routes import STORE


class WarmRequest(msgspec.Struct):
    """The body of a chat or of a completion, with any other field of that route."""

    prompt: str | list[Any] | None = None
    messages: list[dict[str, Any]] | None = None
    cache_salt: str | None = None
    cache_retention: list[Retention] = msgspec.field(default_factory=list)


class EraseRequest(msgspec.Struct, forbid_unknown_fields=True):
    cache_salt: str


class CacheRoutes:
    def __init__(self, frontend: PrimaryFrontend, model: str, *others: PrimaryFrontend) -> None:
        """Clearing and erasing reach the `others` too."""
        self._frontend = frontend
        self._frontends = frontend, *others
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/admin/cache/warm", self.warm),
            web.post("/admin/cache/clear", self.clear),
            web.post("/admin/cache/erase", self.erase),
            web.post("/admin/profile/start", self.start_profile),
            web.post("/admin/profile/stop", self.stop_profile),
        ]

    async def warm(self, request: web.Request) -> web.Response:
        """Any chat or completion body. Its prompt is computed, and no reply."""
        body = await read_with(request, chat_or_completion)
        return json_response({"usage": await warm(self._frontend, self._model, body)})

    async def clear(self, request: web.Request) -> web.Response:
        await read_command(request, NoFields)
        for frontend in self._frontends:
            await frontend.clear_cache()
        await asyncio.to_thread(request.app[STORE].clear)
        return json_response({"cleared": True})

    async def erase(self, request: web.Request) -> web.Response:
        salt = (await read_command(request, EraseRequest)).cache_salt
        for frontend in self._frontends:
            await frontend.clear_cache(salt)
        await asyncio.to_thread(request.app[STORE].clear, salt)
        return json_response({"erased": True})

    async def start_profile(self, request: web.Request) -> web.Response:
        await read_command(request, NoFields)
        await self._frontend.profile(start=True)
        return json_response({"profiling": True})

    async def stop_profile(self, request: web.Request) -> web.Response:
        await read_command(request, NoFields)
        return json_response({"trace_file": await self._frontend.profile(start=False)})


async def warm(frontend: PrimaryFrontend, model: str, body: Request) -> dict[str, Any]:
    """Returns the `usage`."""
    prompts, params = engine_inputs(frontend, model, body)
    params = msgspec.structs.replace(without_reply(params), prompt_logprobs=None)
    requests = await frontend.preprocessor.process_all(prompts, params)
    return usage(await frontend.generate(*requests))


def chat_or_completion(content: Any) -> Request:
    fields = content if isinstance(content, dict) else {}
    is_chat = fields.get("messages") is not None
    if is_chat == any(fields.get(name) is not None for name in ("prompt", "prompt_embeds")):
        raise InvalidRequest("give either prompt or messages", "prompt")
    return convert_body(content, ChatRequest if is_chat else CompletionRequest)
