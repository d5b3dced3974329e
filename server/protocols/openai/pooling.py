"""Embeddings and scores: one pass over a prompt, with no reply."""

import math
import struct
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

import msgspec
from aiohttp import web
from msgspec import Meta

from engine import InvalidRequest, SamplingParams
from engine.frontend.frontend import Frontend
from engine.frontend.pooling_processor import Pairs
from engine.frontend.processed_request import ProcessedRequest
from engine.protocol.model_info import Task
from engine.protocol.params import CacheHint
from engine.protocol.results import Pooled, unit_length
from server.http.bodies import read_body
from server.http.responses import encoded_list, json_response, off_loop_if
from server.protocols.adapter import Json
from server.protocols.model_names import adapter_for, with_adapter
from server.protocols.openai.requests import MAX_CHOICES, each_prompt
from server.protocols.openai.usage import usage

_PARAMS = "add_special_tokens truncate_prompt_tokens priority cache_salt cache_store cache_hint"


class PoolingRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    input: str | list[int | str | list[int]] | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    priority: int = 0
    cache_salt: str | None = None
    cache_store: bool = True
    cache_hint: CacheHint | None = None
    user: str | None = None


class ScoreRequest(PoolingRequest, kw_only=True):
    text_1: str | list[str] | None = None
    """One text for all of `text_2`, or one for each."""
    text_2: str | list[str] | None = None
    instruction: str | None = None

    def pairs(self) -> Pairs | None:
        if self.text_1 is None and self.text_2 is None and self.instruction is None:
            return None
        if self.input is not None or self.messages is not None:
            raise InvalidRequest("give input, messages, or text_1 and text_2", "input")
        first, second = ([x] if isinstance(x, str) else x for x in (self.text_1, self.text_2))
        if not (first and second):
            raise InvalidRequest("give both text_1 and text_2", "text_2" if first else "text_1")
        if len(first) not in (1, len(second)):
            raise InvalidRequest("text_1 must have one text, or as many as text_2", "text_1")
        if len(second) > MAX_CHOICES:
            raise InvalidRequest(f"text_2: a request scores {MAX_CHOICES} pairs at most", "text_2")
        return Pairs(first * (len(second) // len(first)), second, self.instruction)


class EmbeddingRequest(PoolingRequest, kw_only=True):
    prompt_name: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None


@dataclass
class PoolingAdapter:
    """The protocol adapter of the embeddings and score routes."""

    _frontend: Frontend
    _model: str
    _request: PoolingRequest
    requests: list[ProcessedRequest]

    @classmethod
    async def create(
        cls, frontend: Frontend, model: str, request: PoolingRequest
    ) -> "PoolingAdapter":
        adapter = adapter_for(frontend, request.model, model)
        params = SamplingParams(**{name: getattr(request, name) for name in _PARAMS.split()})
        params, width = with_adapter(params, adapter), frontend.core.model.embedding.size
        if isinstance(request, ScoreRequest) and (pairs := request.pairs()):
            requests = await frontend.preprocessor.process_pairs(pairs, params, ranking=False)
            return cls(frontend, adapter or model, request, requests)
        if isinstance(request, EmbeddingRequest) and (request.dimensions or 0) > width:
            raise InvalidRequest(f"dimensions: this model has only {width}", "dimensions")
        if (request.input is None) == (request.messages is None):
            raise InvalidRequest("give either input or messages", "input")
        given = request.input
        prompts = [request.messages or ""] if given is None else each_prompt(given, "input")
        task: Task = "score"
        if isinstance(request, EmbeddingRequest):
            task, params = "embed", msgspec.structs.replace(params, prompt_name=request.prompt_name)
        requests = await frontend.preprocessor.process_pooling(task, prompts, params)
        return cls(frontend, adapter or model, request, requests)

    async def response(self) -> Json:
        results = cast(list[Pooled], await self._frontend.generate(*self.requests))
        items = (self._describe(result.pooled) | {"index": result.index} for result in results)
        return {
            "object": "list",
            "data": await off_loop_if(results[8:], lambda: encoded_list(items)),
            "model": self._model,
            "system_fingerprint": results[0].weights_version,
            "usage": usage(results),
        }

    def _describe(self, pooled: list[float]) -> Json:
        request, model = self._request, self._frontend.core.model
        if not isinstance(request, EmbeddingRequest):
            preprocessor, reranker = (
                self._frontend.preprocessor,
                self._frontend.preprocessor.reranker,
            )
            described = _describe_scores(reranker.logits(pooled), model.labels or ["yes"])
            if preprocessor.reranks and not reranker.refusal:
                described["score"] = reranker.relevance(pooled)
            return described
        values = pooled[: request.dimensions]
        values = unit_length(values) if model.embedding.unit_length else values
        packed = request.encoding_format == "base64"  # which is how bytes are written in JSON
        embedding = struct.pack(f"<{len(values)}f", *values) if packed else values
        return {"object": "embedding", "embedding": embedding}


class PoolingRoutes:
    def __init__(self, frontend: Frontend, model: str) -> None:
        self._frontend = frontend
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/embeddings", self.embeddings), web.post("/v1/score", self.score)]

    async def embeddings(self, request: web.Request) -> web.Response:
        return await self._answer(await read_body(request, EmbeddingRequest))

    async def score(self, request: web.Request) -> web.Response:
        return await self._answer(await read_body(request, ScoreRequest))

    async def _answer(self, body: PoolingRequest) -> web.Response:
        adapter = await PoolingAdapter.create(self._frontend, self._model, body)
        return json_response(await adapter.response())


def _describe_scores(scores: list[float], labels: list[str]) -> Json:
    """One score's probability is its sigmoid, which is its softmax against a score of 0."""
    rivals = scores if len(scores) > 1 else [*scores, 0.0]
    peak = max(rivals)
    total = sum(math.exp(score - peak) for score in rivals)
    probs = [math.exp(score - peak) / total for score in scores]
    label = labels[scores.index(max(scores))]
    return {"object": "score", "scores": scores, "probs": probs, "label": label}
