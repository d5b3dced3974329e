"""Errors in OpenAI's shape."""

from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from engine.errors import (
    EngineError,
    InvalidRequest,
    Overloaded,
    Unavailable,
    UnknownModel,
)
from server.http.responses import json_response

_STATUSES = ((UnknownModel, 404), (InvalidRequest, 400), (Overloaded, 429), (Unavailable, 503))


def status_of(error: EngineError) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)


def describe(error: EngineError) -> dict[str, Any]:
    return _body(status_of(error), str(error), error)


def _body(status: int, message: str, cause: object = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {
            "message": message,
            "type": "rate_limit_error" if status == 429 else kind,
            "param": getattr(cause, "param", None),
            "code": getattr(cause, "code", None),
        }
    }


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except EngineError as error:
        status = status_of(error)
        response = json_response(describe(error), status)
        if status == 429:
            response.headers["Retry-After"] = "1"
        return response
    except web.HTTPError as error:
        error.__traceback__ = None  # the request holds a 404, which would hold the request in turn
        response = json_response(_body(error.status, error.text or error.reason), error.status)
        for name in {"Allow", "WWW-Authenticate"} & error.headers.keys():
            response.headers[name] = error.headers[name]
        return response
