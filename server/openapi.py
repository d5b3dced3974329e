"""The OpenAPI document, made from the routes and the types that read their bodies."""

import functools
import re
from importlib.metadata import version
from typing import Any, Literal, NamedTuple

import msgspec
from aiohttp import web

from engine import Chat, SamplingParams
from engine.protocol.stats import Stats
from server.admin.cache import EraseRequest, WarmRequest
from server.admin.replicas import AddReplica, RemoveReplica
from server.admin.weights import LoadRequest, UnloadRequest, UpdateRequest
from server.http.access import is_admin
from server.http.responses import json_response
from server.protocols import native
from server.protocols.adapter import Json
from server.protocols.anthropic.requests import MessagesRequest
from server.protocols.openai.audio import TASKS as AUDIO_TASKS
from server.protocols.openai.audio import AudioRequest
from server.protocols.openai.pooling import EmbeddingRequest, ScoreRequest
from server.protocols.openai.requests import ChatRequest, CompletionRequest
from server.protocols.rerank import PATHS as RERANK_PATHS
from server.protocols.rerank import RerankRequest
from server.protocols.responses.requests import ResponseRequest
from server.protocols.tgi import requests as tgi
from server.protocols.tokenize import DetokenizeRequest, TokenizeRequest


# Two routes read their bodies in parts. These are the same bodies with the parts' types in place.
class TgiRequest(tgi.Request, frozen=True):
    parameters: tgi.Parameters = tgi.Parameters(do_sample=True)  # type: ignore[assignment]


class NativeRequest(native.NativeRequest):
    prompt: str | list[Any] | Chat  # type: ignore[assignment]
    params: SamplingParams = SamplingParams()  # type: ignore[assignment]


class Cause(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(msgspec.Struct):
    """OpenAI's shape. `param` is the field at fault."""

    error: Cause


class AnthropicCause(msgspec.Struct):
    type: str
    message: str


class AnthropicError(msgspec.Struct):
    type: Literal["error"]
    error: AnthropicCause


class TgiError(msgspec.Struct):
    """TGI's shape."""

    error: str
    error_type: str


_JSON, _EVENTS = "application/json", "text/event-stream"


class Operation(NamedTuple):
    summary: str
    bodies: tuple[type, ...] = ()
    """The route takes any one of these."""
    media: tuple[str, ...] = (_JSON,)
    reply: type | None = None
    errors: tuple[type, ...] = (Error,)
    body_media: str = _JSON


_EITHER = (_JSON, _EVENTS)
_TGI = (TgiError, Error)  # a missing key is refused before the route is reached
OPERATIONS = {
    "POST /v1/chat/completions": Operation("Continue a chat", (ChatRequest,), _EITHER),
    "POST /v1/completions": Operation("Continue a prompt", (CompletionRequest,), _EITHER),
    "POST /v1/responses": Operation("Make a response", (ResponseRequest,), _EITHER),
    "GET /v1/responses/{id}": Operation("Give a stored response"),
    "DELETE /v1/responses/{id}": Operation("Delete a stored response"),
    "POST /v1/messages": Operation(
        "Make a message, as Anthropic does", (MessagesRequest,), _EITHER, errors=(AnthropicError,)
    ),
    "POST /v1/messages/count_tokens": Operation(
        "Count its prompt's tokens", (MessagesRequest,), errors=(AnthropicError,)
    ),
    "POST /v1/embeddings": Operation("Embed prompts", (EmbeddingRequest,)),
    "POST /v1/score": Operation("Score prompts, or pairs of texts", (ScoreRequest,)),
    **{f"POST {path}": Operation("Rank documents", (RerankRequest,)) for path in RERANK_PATHS},
    **{
        f"POST {path}": Operation(
            f"{task.title()} speech",
            (AudioRequest,),
            (_JSON, "text/plain"),
            body_media="multipart/form-data",
        )
        for path, task in AUDIO_TASKS.items()
    },
    "POST /v1/load_lora_adapter": Operation("Load an adapter", (LoadRequest,)),
    "POST /v1/unload_lora_adapter": Operation("Unload an adapter", (UnloadRequest,)),
    "GET /v1/models": Operation("List the models"),
    "GET /v1/models/{name}": Operation("Describe a model"),
    "POST /": Operation("Generate, as the Inference API does", (TgiRequest,), _EITHER, errors=_TGI),
    "POST /generate": Operation("Generate, as TGI does", (TgiRequest,), errors=_TGI),
    "POST /generate_stream": Operation(
        "Stream, as TGI does", (TgiRequest,), (_EVENTS,), errors=_TGI
    ),
    "POST /invocations": Operation(
        "Generate for SageMaker, in the protocol that the body is in",
        (TgiRequest, ChatRequest, CompletionRequest),
        _EITHER,
        errors=_TGI,
    ),
    "POST /tokenize": Operation(
        "Tokenize, as TGI or vLLM does", (TgiRequest, TokenizeRequest), errors=_TGI
    ),
    "POST /chat_tokenize": Operation("Template and tokenize a chat", (ChatRequest,), errors=_TGI),
    "POST /detokenize": Operation("Turn tokens into text", (DetokenizeRequest,)),
    "GET /info": Operation("Describe the model and its limits, as TGI does"),
    "GET /ping": Operation("Check health, for SageMaker", media=(), errors=_TGI),
    "GET /": Operation("Check health, as TGI does", media=(), errors=_TGI),
    "POST /native/generate": Operation("Stream the engine's deltas", (NativeRequest,), (_EVENTS,)),
    f"POST {native.TRANSCRIBE}": Operation(
        "Give the engine's transcription",
        (native.TranscribeRequest,),
        body_media="multipart/form-data",
    ),
    "POST /admin/cache/warm": Operation("Put a prompt in the cache", (WarmRequest,)),
    "POST /admin/cache/clear": Operation("Empty every tier of the cache"),
    "POST /admin/cache/erase": Operation(
        "Remove one salt's pages from every tier", (EraseRequest,)
    ),
    "POST /admin/weights": Operation("Update the weights in place", (UpdateRequest,)),
    "POST /admin/pause": Operation("Make new requests wait, and finish those under way"),
    "POST /admin/resume": Operation("Serve requests again"),
    "POST /admin/sleep": Operation("Give the device's memory back"),
    "POST /admin/wake": Operation("Take it again"),
    "POST /admin/replicas/add": Operation("Start one more replica", (AddReplica,)),
    "POST /admin/replicas/remove": Operation("Drain a replica and stop it", (RemoveReplica,)),
    "POST /admin/profile/start": Operation("Start the torch profiler"),
    "POST /admin/profile/stop": Operation("Stop it, and give the path of its trace"),
    "GET /health": Operation("Check that the core can serve"),
    "GET /stats": Operation("Count requests, tokens and pages", reply=Stats),
    "GET /metrics": Operation("Give metrics to Prometheus", media=("text/plain",)),
    "GET /version": Operation("Give kvtier's version"),
    "GET /openapi.json": Operation("This document"),
}
_KEYS = {
    "apiKey": "The value of --api-key. Without that flag, none is needed.",
    "adminKey": "The value of --admin-key. Without that flag, the admin routes are off.",
}


async def openapi(request: web.Request) -> web.Response:
    return json_response(document(request.app))


@functools.lru_cache(maxsize=1)
def document(app: web.Application) -> Json:
    routes = [(r.method, r.resource.canonical) for r in app.router.routes() if r.resource]
    served = {route: known for route in routes if (known := OPERATIONS.get(" ".join(route)))}
    kinds = [kind for op in served.values() for kind in (*op.bodies, op.reply, *op.errors) if kind]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas["MessageItem"]["required"].remove("type")  # it is filled in before decoding
    schema_of = dict(zip(kinds, references, strict=True))
    paths: dict[str, Json] = {}
    for (method, path), operation in served.items():
        paths.setdefault(path, {})[method.lower()] = _describe(path, operation, schema_of)
    keys = {
        name: {"type": "http", "scheme": "bearer", "description": description}
        for name, description in _KEYS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvtier", "version": version("kvtier")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


def _describe(path: str, operation: Operation, schema_of: dict[type, Json]) -> Json:
    def any_of(kinds: tuple[type, ...], media: str = _JSON) -> Json:
        options = [schema_of[kind] for kind in kinds]
        return {media: {"schema": options[0] if len(options) == 1 else {"anyOf": options}}}

    reply = any_of((operation.reply,)) if operation.reply else {m: {} for m in operation.media}
    described = {
        "summary": operation.summary,
        "security": _security(path),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {
            "200": {"description": "Success", "content": reply},
            "default": {"description": "A refusal or a fault", "content": any_of(operation.errors)},
        },
    }
    if operation.bodies:
        content = any_of(operation.bodies, operation.body_media)
        described["requestBody"] = {"required": True, "content": content}
    return described


def _security(path: str) -> list[Json]:
    if path == "/health":
        return []
    return [{"adminKey" if is_admin(path) else "apiKey": []}]
