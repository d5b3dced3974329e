"""Admin routes that add and remove replicas."""

from typing import Literal

import msgspec
from aiohttp import web

from engine.frontend.primary import PrimaryFrontend
from server.http.bodies import read_command
from server.http.responses import json_response


class AddReplica(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["decode", "prefill"] = "decode"


class RemoveReplica(msgspec.Struct, forbid_unknown_fields=True):
    replica: int


class ReplicaRoutes:
    def __init__(self, frontend: PrimaryFrontend) -> None:
        self._frontend = frontend

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/admin/replicas/add", self.add),
            web.post("/admin/replicas/remove", self.remove),
        ]

    async def add(self, request: web.Request) -> web.Response:
        body = await read_command(request, AddReplica)
        index = await self._frontend.core_client.add_replica(prefill=body.role == "prefill")
        return json_response({"replica": index})

    async def remove(self, request: web.Request) -> web.Response:
        body = await read_command(request, RemoveReplica)
        await self._frontend.core_client.remove_replica(body.replica)
        return json_response({"removed": body.replica})
