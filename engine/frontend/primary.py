"""The frontend that owns the cores, and so also changes and inspects them."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.core.client import CoreClient
from engine.errors import EngineError, InvalidRequest
from engine.frontend.adapter_registry import AdapterRegistry
from engine.frontend.commands import CommandQueue
from engine.frontend.frontend import Frontend
from engine.frontend.preprocessor import TextAssets
from engine.frontend.tokenizer_actor import PendingQuery, TokenizerActor
from engine.frontend.tracing import Tracer
from engine.frontend.weight_sync import WeightSync
from engine.ipc.mailbox import Mailbox
from engine.protocol import messages as m
from engine.protocol.params import SamplingParams, checked_params
from engine.protocol.stats import Stats
from tiers.keys import tenant_digest


class PrimaryFrontend(Frontend):
    adapters: AdapterRegistry

    def __init__(
        self,
        start: m.StartCore,
        assets: TextAssets,
        core: m.Ready,
        core_client: CoreClient,
        inbox: Mailbox,
        actor: TokenizerActor,
        tracer: Tracer | None,
    ) -> None:
        self.core_client, self.folder = core_client, Path(start.folder)
        self.latencies = actor.latencies
        self.on_cache_cleared: list[Callable[[], None]] = []
        self._actor = actor
        self._commands = CommandQueue(self._query, start.worker_state)
        self.weight_sync = WeightSync(self._commands, inbox, core.weights)
        adapters = AdapterRegistry(self._commands)
        super().__init__(start.config, assets, core, inbox, adapters, tracer)

    @property
    def healthy(self) -> bool:
        return self.core_client.healthy and not (
            self.weight_sync.refusal or self._actor.lost_weights
        )

    @property
    def max_requests(self) -> int:
        return self._actor.max_requests()

    @property
    def core_restarts(self) -> int:
        return self.core_client.restarts

    async def stats(self) -> Stats:
        """All counts but the latencies start again from zero when the core is restarted."""
        stats = (await self._query(m.GetStats)).stats
        stats.core_restarts, stats.latencies = self.core_restarts, copy.deepcopy(self.latencies)
        stats.recent_requests = list(self._actor.recent_requests)
        return stats

    async def profile(self, start: bool) -> str | None:
        """Start the profiler, or stop it and return the path of its trace."""
        answer = await self._query(m.Profile, start)
        if answer.error:
            raise InvalidRequest(answer.error)
        return answer.trace_file

    async def clear_cache(self, cache_salt: str | None = None) -> None:
        """With a salt, only its pages go."""
        checked_params(SamplingParams(cache_salt=cache_salt))
        tenant = None if cache_salt is None else tenant_digest(cache_salt)
        for clear in (self.clear_token_cache, *self.on_cache_cleared):
            clear()
        if (await self._query(m.ClearCache, tenant)).failed:
            raise EngineError("memory was cleared, but a tier below it could not be: see the log")

    async def close(self) -> None:
        self._closed = True
        self.adapters.close()
        await self._commands.close()
        self.weight_sync.close()
        await super().close()

    async def _query(self, kind: Callable[..., m.Query | m.Pause], *fields: object) -> Any:
        answers: Mailbox[Any] = Mailbox()
        with self._calling([PendingQuery(kind(next(self.request_ids), *fields), answers)]):
            (answer,) = await answers.receive()
        if isinstance(answer, EngineError):
            raise answer
        return answer
