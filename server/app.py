"""The HTTP application."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

from aiohttp import web

from engine.errors import Unavailable
from engine.frontend.frontend import Frontend
from engine.frontend.primary import PrimaryFrontend
from server.admin.cache import CacheRoutes
from server.admin.replicas import ReplicaRoutes
from server.admin.weights import WeightRoutes
from server.config import ServerConfig
from server.dashboard.files import serve_dashboard
from server.http.access import require_keys
from server.http.notices import send_notices
from server.http.origins import guard_origins
from server.http.request_ids import add_request_id
from server.http.responses import json_response
from server.http.unknown_routes import explain_unknown_routes
from server.metrics.routes import MetricsRoutes
from server.openapi import openapi
from server.protocols.anthropic.errors import anthropic_errors
from server.protocols.anthropic.routes import AnthropicRoutes
from server.protocols.model_names import adapter_for, set_served_names
from server.protocols.model_router import routes_by_model
from server.protocols.native import NativeRoutes
from server.protocols.openai.audio import AudioRoutes
from server.protocols.openai.errors import errors_as_json
from server.protocols.openai.pooling import PoolingRoutes
from server.protocols.openai.routes import OpenAIRoutes
from server.protocols.rerank import RerankRoutes
from server.protocols.responses.routes import STORE, ResponsesRoutes, open_store
from server.protocols.tgi.routes import TgiRoutes

MAX_BODY = 32 << 20


def create_app(
    frontend: PrimaryFrontend,
    config: ServerConfig,
    model: str,
    extras: Mapping[str, PrimaryFrontend] = {},
) -> web.Application:
    """`extras` are the other models, by name. Only the main one's weights can be changed."""
    return _guarded(create_private_app(frontend, config, model, extras), config)


def create_private_app(
    frontend: PrimaryFrontend,
    config: ServerConfig,
    model: str,
    extras: Mapping[str, PrimaryFrontend],
) -> web.Application:
    """Every route, and no guard: for requests that an HTTP worker has checked."""
    app, frontends = _model_app(frontend, config, model, extras), [frontend, *extras.values()]

    async def health(request: web.Request) -> web.Response:
        for one in frontends:
            if not one.healthy:
                usual = (
                    "the engine's core is restarting, making no progress, or has lost its weights"
                )
                whose = f"{one.model_names[0]}: " if extras else ""
                raise Unavailable(whose + (one.weight_sync.refusal or usual))
        return json_response({"status": "ok"})

    name = frontend.model_names[0]
    app.add_routes([web.get("/health", health), *routes_by_model(frontends, _stats_routes)])
    app.add_routes(WeightRoutes(frontend).routes())
    app.add_routes(CacheRoutes(frontend, name, *extras.values()).routes())
    app.add_routes(ReplicaRoutes(frontend).routes())
    app.add_routes([*MetricsRoutes(*frontends).routes(), web.get("/openapi.json", openapi)])
    return app


def create_worker_app(
    frontend: Frontend,
    config: ServerConfig,
    model: str,
    extras: Mapping[str, Frontend],
    forwarded: Sequence[web.RouteDef],
) -> web.Application:
    return _guarded(_model_app(frontend, config, model, extras, forwarded), config)


def _model_app(
    frontend: Frontend,
    config: ServerConfig,
    model: str,
    extras: Mapping[str, Frontend],
    overrides: Sequence[web.RouteDef] = (),
) -> web.Application:
    """The routes that any frontend can serve."""
    frontends = [frontend, *extras.values()]

    async def own_version(request: web.Request) -> web.Response:
        return json_response({"version": version("kvtier")})

    async def models(request: web.Request) -> web.Response:
        cards = [card for routes in listed for card in routes.cards()]
        return json_response({"object": "list", "data": cards})

    middlewares = [errors_as_json, anthropic_errors, explain_unknown_routes]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY)
    send_notices(app)
    app[STORE] = open_store(frontend.config, config.response_store_bytes)
    set_served_names(frontend, config.served_model_name or [model])
    for name, other in extras.items():
        set_served_names(other, [name])
    listed = [OpenAIRoutes(one, one.model_names[0]) for one in frontends]
    app.add_routes([*overrides, web.get("/v1/models", models)])
    app.add_routes(routes_by_model(frontends, _model_routes))
    app.add_routes([web.get("/version", own_version)])
    return app


def _guarded(app: web.Application, config: ServerConfig) -> web.Application:
    app.middlewares.append(serve_dashboard())
    guard_origins(app, config)
    app.middlewares.append(require_keys(config))
    app.on_response_prepare.append(add_request_id)
    return app


def _stats_routes(frontend: PrimaryFrontend, name: str) -> list[web.RouteDef]:
    async def stats(request: web.Request) -> web.Response:
        adapter_for(frontend, request.query.get("model"), name)
        return json_response(await frontend.stats())

    return [web.get("/stats", stats)]


def _model_routes(frontend: Frontend, name: str) -> list[web.RouteDef]:
    routes = []
    for protocol in (
        OpenAIRoutes,
        ResponsesRoutes,
        AnthropicRoutes,
        PoolingRoutes,
        RerankRoutes,
        AudioRoutes,
        TgiRoutes,
        NativeRoutes,
    ):
        routes += protocol(frontend, name).routes()
    return routes
