"""OpenTelemetry traces: a span for each choice, with its queueing, loads, prefill and decode.

The core only notes when each phase ended. The spans are made here, once the choice has finished.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from typing import Any

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.protocol.core_output import CacheHit, Output

trace_headers: ContextVar[Mapping[str, str]] = ContextVar("trace_headers")
"""The caller's HTTP headers, whose `traceparent` makes our spans part of its trace."""


@contextlib.asynccontextmanager
async def open_tracer(config: EngineConfig) -> AsyncIterator["Tracer | None"]:
    endpoint = config.otlp_traces_endpoint
    tracer = Tracer(endpoint, config.model) if endpoint else None
    try:
        yield tracer
    finally:
        if tracer:
            await asyncio.to_thread(tracer.close)


class Tracer:
    def __init__(self, endpoint: str, model: str) -> None:
        try:  # an optional dependency
            from opentelemetry import propagate, trace
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise EngineError(
                'otlp_traces_endpoint needs: pip install ".[otel]" in a clone'
            ) from None
        exporter: Any = over_http if endpoint.endswith("/v1/traces") else over_grpc
        resource = Resource.create({"service.name": "kvtier"}).merge(
            OTELResourceDetector().detect()
        )
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(exporter.OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvtier")
        self._api, self._extract, self._model = trace, propagate.extract, model

    def start(self, prompt_tokens: int) -> "RequestTrace":
        return RequestTrace(self, self._extract(trace_headers.get({})), prompt_tokens)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def export(self, request: "RequestTrace", failed: bool) -> None:
        hit, now = request.cache_hit, time.time()
        attributes: dict[str, Any] = {
            "gen_ai.request.model": self._model,
            "gen_ai.usage.input_tokens": request.prompt_tokens,
            "gen_ai.usage.output_tokens": request.output_tokens,
            "kvtier.cache_miss_reason": hit.miss or "",
            **{f"kvtier.cached_tokens.{tier}": n for tier, n in hit.tokens_by_tier.items()},
        }
        kind, start = self._api.SpanKind.SERVER, _nanoseconds(request.arrived_at)
        span = self._tracer.start_span("llm_request", request.parent, kind, attributes, (), start)
        if failed:
            span.set_status(self._api.StatusCode.ERROR)
        ends = {"queue": hit.admitted_at or now}
        if hit.admitted_at:
            ends |= {f"load {tier}": at for tier, at in hit.loaded_at.items()}
            ends |= {"prefill": request.first_token_at, "decode": now}
        inside = self._api.set_span_in_context(span)
        for name, ended_at in ends.items():
            end = min(max(start, _nanoseconds(ended_at)), _nanoseconds(now))  # clocks may differ
            self._tracer.start_span(name, inside, start_time=start).end(end)
            start = end
        span.end(_nanoseconds(now))


class RequestTrace:
    """What is known so far of one choice. None of its text is."""

    def __init__(self, tracer: Tracer, parent: Any, prompt_tokens: int) -> None:
        self.parent, self.prompt_tokens, self.output_tokens = parent, prompt_tokens, 0
        self.arrived_at, self.first_token_at = time.time(), 0.0
        self.cache_hit = CacheHit({}, None)
        self._tracer = tracer

    def on_output(self, output: Output) -> None:
        if not self.first_token_at:
            self.first_token_at, self.cache_hit = time.time(), output.cache_hit or self.cache_hit
        self.output_tokens += len(output.tokens)

    def end(self, failed: bool) -> None:
        self._tracer.export(self, failed)


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
