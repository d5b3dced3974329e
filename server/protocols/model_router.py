"""Sending each request to the model that it names, on a server that has several."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from engine.errors import UnknownModel
from engine.frontend.frontend import Frontend
from server.http.forms import read_form, text_of
from server.http.responses import off_loop_if
from server.protocols import native, rerank
from server.protocols.openai import audio

_SMALL = 256 << 10
_SPEECH_PATHS = *audio.TASKS, native.TRANSCRIBE

F = TypeVar("F", bound=Frontend)


class _Asked(msgspec.Struct):
    model: str | None = None
    pool: str | None = None


def routes_by_model(
    frontends: Sequence[F], routes: Callable[[F, str], list[web.RouteDef]]
) -> list[web.RouteDef]:
    """The first is the main model. `routes` takes one, and the name that its replies have."""
    tables = [routes(frontend, frontend.model_names[0]) for frontend in frontends]
    if len(tables) == 1:
        return tables[0]
    return [
        web.route(
            alike[0].method,
            alike[0].path,
            _router({f: route.handler for f, route in zip(frontends, alike, strict=True)}),
            **alike[0].kwargs,
        )
        for alike in zip(*tables, strict=True)
    ]


def _router(handlers: Mapping[Frontend, Handler]) -> Handler:
    frontends = list(handlers)

    async def route(request: web.Request) -> web.StreamResponse:
        asked = await _asked(request)
        named = (f for f in frontends if asked.model in (*f.model_names, *f.adapters.names))
        able = (f for f in frontends if _is_meant_for(f, request.path, asked.pool))
        try:
            frontend = next(named, None) or next(able, frontends[0])
            return await handlers[frontend](request)
        except UnknownModel as error:
            if error.param != "model":
                raise
            names = ", ".join(repr(f.model_names[0]) for f in frontends)
            message = f"the model {asked.model!r} does not exist: this server has {names}"
            raise UnknownModel(message, error.param, error.code) from None

    return route


async def _asked(request: web.Request) -> _Asked:
    """A body that cannot be read names nothing. Its route will say what is wrong with it."""
    if request.method != "POST":
        return _Asked(request.match_info.get("name") or request.query.get("model"))
    if request.path in _SPEECH_PATHS:
        return _Asked(*filter(None, text_of(await read_form(request), "model")[-1:]))
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError, web.RequestPayloadError):
        data = (await request.read()).removeprefix(b"\xef\xbb\xbf")
        return await off_loop_if(len(data) > _SMALL, lambda: msgspec.json.decode(data, type=_Asked))
    return _Asked()


def _is_meant_for(frontend: Frontend, path: str, pool: str | None) -> bool:
    """A request that names no model goes to the first that is made for its route."""
    task, reranks = frontend.core.model.task, frontend.preprocessor.reranks
    if path == "/v1/embeddings" or pool == "embed":
        return task == "embed"
    if path in _SPEECH_PATHS:
        return task == "transcribe"
    if path in rerank.PATHS or pool == "rerank":
        return reranks
    if path == "/v1/score" or pool == "score":
        return task == "score" or reranks
    return path == "/stats" or (task == "generate" and not reranks)
