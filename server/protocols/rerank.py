"""Reranking, as the clients of Cohere and Jina ask for it."""

import uuid
from dataclasses import dataclass
from typing import Annotated, Any, cast

import msgspec
from aiohttp import web
from msgspec import Meta

from engine import InvalidRequest, SamplingParams
from engine.frontend.frontend import Frontend
from engine.frontend.pooling_processor import Pairs
from engine.frontend.processed_request import ProcessedRequest
from engine.protocol.params import CacheHint
from engine.protocol.results import Pooled, best_first
from server.http.bodies import read_body
from server.http.responses import json_response
from server.protocols.adapter import Json
from server.protocols.model_names import adapter_for
from server.protocols.openai.requests import MAX_CHOICES
from server.protocols.openai.usage import usage

PATHS = "/v1/rerank", "/v2/rerank", "/rerank"

Positive = Annotated[int, Meta(ge=1)]


class RerankRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | dict[str, Any]], Meta(max_length=MAX_CHOICES)]
    top_n: Annotated[int, Meta(ge=0)] = 0
    """0 is all."""
    return_documents: bool = True
    rank_fields: Annotated[list[str], Meta(max_length=64)] | None = None
    """The fields to rank by, of documents that are objects. By default it is `text`."""
    instruction: str | None = None
    truncation: bool = True
    max_tokens_per_doc: Positive | None = None
    max_chunks_per_doc: Positive = 1
    truncate_prompt_tokens: int | None = None
    priority: int = 0
    cache_salt: str | None = None
    cache_store: bool = True
    cache_hint: CacheHint | None = None

    def text_of(self, index: int) -> str:
        """Several fields are ranked as lines of `name: value`."""
        if isinstance(document := self.documents[index], str):
            return document
        names = self.rank_fields or ["text"]
        for name in names:
            if not isinstance(document.get(name), str):
                message = f"documents[{index}] needs text in its field {name[:64]!r}"
                raise InvalidRequest(message, "documents")
        if len(names) == 1:
            return document[names[0]]
        return "\n".join(f"{name}: {document[name]}" for name in dict.fromkeys(names))


@dataclass
class RerankAdapter:
    _frontend: Frontend
    _model: str
    _request: RerankRequest
    requests: list[ProcessedRequest]

    @classmethod
    async def create(
        cls, frontend: Frontend, model: str, request: RerankRequest
    ) -> "RerankAdapter":
        if request.max_chunks_per_doc > 1:
            message = "max_chunks_per_doc: a long document is cut, and not split into chunks"
            raise InvalidRequest(message, "max_chunks_per_doc")
        adapter, keep = adapter_for(frontend, request.model, model), request.truncate_prompt_tokens
        params = SamplingParams(
            adapter=adapter,
            truncate_prompt_tokens=-1 if keep is None and request.truncation else keep,
            priority=request.priority,
            cache_salt=request.cache_salt,
            cache_store=request.cache_store,
            cache_hint=request.cache_hint,
        )
        texts = [request.text_of(index) for index in range(len(request.documents))]
        queries = [request.query] * len(texts)
        pairs = Pairs(queries, texts, request.instruction, request.max_tokens_per_doc)
        requests = await frontend.preprocessor.process_pairs(pairs, params, ranking=True)
        return cls(frontend, adapter or model, request, requests)

    async def response(self) -> Json:
        results = cast(list[Pooled], await self._frontend.generate(*self.requests))
        reranker = self._frontend.preprocessor.reranker
        scores = (reranker.relevance(result.pooled) for result in results)
        counts = usage(results) if results else {"prompt_tokens": 0, "total_tokens": 0}
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "object": "list",
            "model": self._model,
            "results": [
                {"index": one.index, "relevance_score": one.score} | self._document(one.index)
                for one in best_first(scores, self._request.top_n)
            ],
            "usage": counts,
            "meta": {"tokens": {"input_tokens": counts["prompt_tokens"]}},
        }

    def _document(self, index: int) -> Json:
        if not self._request.return_documents:
            return {}
        given = self._request.documents[index]
        fields = {} if isinstance(given, str) else given
        return {"document": {"text": self._request.text_of(index)} | fields}


class RerankRoutes:
    def __init__(self, frontend: Frontend, model: str) -> None:
        self._frontend = frontend
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self.rerank) for path in PATHS]

    async def rerank(self, request: web.Request) -> web.Response:
        body = await read_body(request, RerankRequest)
        adapter = await RerankAdapter.create(self._frontend, self._model, body)
        return json_response(await adapter.response())
