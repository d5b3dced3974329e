"""The whole server, on random weights, through HTTP."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.setup import Setup
from benchmarks.load import Timing, complete, random_prompt
from tests.support.server import Server

ENDLESS_SCHEMA = {"type": "array", "items": {"type": "string", "minLength": 8}, "minItems": 300}
FEATURES: dict[str, dict[str, Any]] = {
    "penalties": {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "logprobs": {"logprobs": 5},
    "a schema": {"structured_outputs": {"json": ENDLESS_SCHEMA}},
}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-deterministic": {"no-deterministic": True},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "int4": {"quantization": "int4"},
}


class Load(NamedTuple):
    step_seconds: float
    context: float
    idle_share: float


class OneServerAtATime(ExitStack):
    """Each takes most of the card's memory. A server that will not start is tried only once."""

    def __init__(self) -> None:
        super().__init__()
        self._current: tuple[object, Future[Server]] | None = None

    def close(self) -> None:
        self._current = None
        super().close()

    def get(self, name: object, make: Callable[[], Server]) -> Server:
        if not self._current or self._current[0] != name:
            self.close()
            with ThreadPoolExecutor(1) as pool:
                self._current = name, pool.submit(self.enter_context, make())
        return self._current[1].result()


class Served:
    """Results are kept, so that a ratio's baseline is measured while its server is up."""

    def __init__(self, setup: Setup, scratch: Path, servers: OneServerAtATime) -> None:
        self._setup, self._servers = setup, servers
        self._model = setup.write_model(scratch)
        self.one_stream, self.throughput = cache(self._one_stream), cache(self._throughput)

    def _one_stream(self, variant: str) -> float:
        return self._rate(self._server(variant), 128, self._setup.reply)

    def _throughput(self, variant: str, reply: int, feature: str = "") -> float:
        """Output tokens a second for a crowd of requests that come at once, prefill included."""
        s, server = self._setup, self._server(variant)
        prompts = [self._fresh(s.crowd_tokens) for _ in range(s.crowd)]
        server.settle()
        runs = complete(server.url, prompts, reply, temperature=1, **FEATURES.get(feature, {}))
        return s.crowd * reply / max(run.last for run in runs)

    def prefill_ms(self) -> float:
        runs = [self._ask(self._server(), self._fresh(self._setup.prompt)) for _ in range(4)]
        return 1000 * statistics.median(run.first for run in runs[1:])

    @cached_property
    def load(self) -> Load:
        """From the server's own counts, between two moments when every stream was decoding."""
        s, server = self._setup, self._server()
        before, moments = server.settle(), []
        prompts = [self._fresh(s.context) for _ in range(s.streams)]
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(complete, server.url, prompts, s.reply)
            while not running.done():
                now = server.stats()
                grown = {k: now[k] - before[k] for k in ("computed_tokens", "generated_tokens")}
                prefilled = grown["computed_tokens"] - grown["generated_tokens"] + s.streams
                if prefilled >= s.streams * s.context and now["running"] == s.streams:
                    moments.append(now | grown | {"time": time.perf_counter()})
                time.sleep(0.01)
            running.result()
        first, last = moments[0], moments[-1]
        seconds, steps, busy = (last[k] - first[k] for k in ("time", "steps", "busy_seconds"))
        context = (first["computed_tokens"] + last["computed_tokens"]) / 2 / s.streams
        return Load(seconds / steps, context, max(0.0, 1 - busy / seconds))

    def repeating_speedup(self) -> float:
        """Random weights quote nothing, so a bias makes the reply one token over and over."""
        usual = self.undrafted_rate
        return self._short_rate(self._smaller(), logit_bias={"7": 100}) / usual

    def unpredictable_speed(self) -> float:
        usual = self.undrafted_rate
        return self._short_rate(self._smaller(), temperature=2) / usual

    def host_hit_speedup(self) -> float:
        s, server = self._setup, self._smaller()
        documents = [self._fresh(s.prompt + 8) for _ in range(3)]
        self._ask(server, self._fresh(s.prompt + 8))
        cold = [self._ask(server, document) for document in documents]
        warm = [self._ask(server, document) for document in documents]
        for run in warm:
            by_tier = run.usage["prompt_tokens_details"]["cached_tokens_by_tier"]
            if by_tier["host"] < 0.85 * s.prompt:
                raise RuntimeError(f"a prompt did not come from the host: {run.usage}")
        return statistics.median(r.first for r in cold) / statistics.median(r.first for r in warm)

    @cached_property
    def undrafted_rate(self) -> float:
        return self._short_rate(self._server(), temperature=2)

    def _server(self, variant: str = "default") -> Server:
        settings = VARIANTS[variant]
        if variant == "fp8" and self._setup.device == "cuda":
            settings = settings | {"quantize_activations": True}
        return self._servers.get(variant, lambda: self._serve(**settings))

    def _smaller(self) -> Server:
        """It drafts by n-grams, and its device holds one long prompt."""
        settings = {"device_cache_tokens": self._setup.prompt + 32, "speculate": "ngram"}
        return self._servers.get("smaller", lambda: self._serve(**settings))

    def _short_rate(self, server: Server, **extra: Any) -> float:
        return self._rate(server, 16, min(self._setup.reply, self._setup.prompt), **extra)

    def _rate(self, server: Server, prompt: int, reply: int, **extra: Any) -> float:
        runs = [self._ask(server, self._fresh(prompt), reply, **extra) for _ in range(3)]
        return (reply - 1) / statistics.median(run.last - run.first for run in runs)

    def _serve(self, **settings: object) -> Server:
        s = self._setup
        size = 6 * s.prompt * s.token_bytes
        tiers = {"host_cache": size, "disk_cache": max(size, 64 << 20)}
        options = {"device": s.device, "load_format": "dummy", **tiers, **settings}
        return Server(self._model, None, disk_cache_dir=self._model / "cache", **options)

    def _fresh(self, length: int) -> list[int]:
        return random_prompt(length, self._setup.vocabulary)

    def _ask(self, server: Server, prompt: list[int], tokens: int = 1, **extra: Any) -> Timing:
        server.settle()
        return complete(server.url, [prompt], tokens, **extra)[0]
