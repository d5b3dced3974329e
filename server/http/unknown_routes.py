"""Saying what is wrong with a path or a method. The usual cause is a client's base URL."""

from aiohttp import web
from aiohttp.typedefs import Handler


@web.middleware
async def explain_unknown_routes(request: web.Request, handler: Handler) -> web.StreamResponse:
    error = request.match_info.http_exception
    if isinstance(error, web.HTTPMethodNotAllowed):
        allowed = " or ".join(sorted(error.allowed_methods))
        error.text = f"this route takes {allowed}, not {request.method}"
    elif error is not None:
        error.text = f"there is no route {request.path!r}: {_hint(request)}"
    return await handler(request)


def _hint(request: web.Request) -> str:
    routes = {resource.canonical for resource in request.app.router.resources()}
    words = [word for word in request.path.split("/") if word and word != "v1"]
    for meant in ("/".join(["/v1", *words]), "/".join(["", *words])):
        if meant in routes:
            return f"did you mean {meant}?"
    return "/openapi.json lists them"
