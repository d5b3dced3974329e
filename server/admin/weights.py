"""Admin routes for adapters and weights."""

from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from engine import Broadcast, InvalidRequest
from engine.frontend.primary import PrimaryFrontend
from server.http.bodies import NoFields, read_command
from server.http.responses import json_response


class UnloadRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    lora_name: str


class LoadRequest(UnloadRequest, kw_only=True):
    lora_path: str
    load_inplace: bool = False


class UpdateRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    path: str | None = None
    broadcast: Broadcast | None = None
    version: str | None = None


class WeightRoutes:
    def __init__(self, frontend: PrimaryFrontend) -> None:
        self._frontend = frontend

    def routes(self) -> list[web.RouteDef]:
        weight_sync = self._frontend.weight_sync
        return [
            web.post("/v1/load_lora_adapter", self.load_adapter),
            web.post("/v1/unload_lora_adapter", self.unload_adapter),
            web.post("/admin/weights", self.update_weights),
            web.post("/admin/pause", _switch(weight_sync.pause, paused=True)),
            web.post("/admin/resume", _switch(weight_sync.resume, paused=False)),
            web.post("/admin/sleep", _switch(weight_sync.sleep, asleep=True)),
            web.post("/admin/wake", _switch(weight_sync.wake, asleep=False)),
        ]

    async def load_adapter(self, request: web.Request) -> web.Response:
        body = await read_command(request, LoadRequest)
        if body.lora_name in self._frontend.model_names:
            raise InvalidRequest("that is the name of the base model", "lora_name")
        await self._frontend.adapters.load(body.lora_name, body.lora_path, body.load_inplace)
        return json_response({"loaded": body.lora_name})

    async def unload_adapter(self, request: web.Request) -> web.Response:
        body = await read_command(request, UnloadRequest)
        self._frontend.adapters.unload(body.lora_name)
        return json_response({"unloaded": body.lora_name})

    async def update_weights(self, request: web.Request) -> web.Response:
        body = await read_command(request, UpdateRequest)
        if not (source := body.path or body.broadcast) or (body.path and body.broadcast):
            raise InvalidRequest("give either path or broadcast", "path")
        return json_response(
            {"version": await self._frontend.weight_sync.update(source, body.version)}
        )


def _switch(change: Callable[[], Awaitable[None]], **state: bool) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        await read_command(request, NoFields)
        await change()
        return json_response(state)

    return handle
