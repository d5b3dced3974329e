"""One rank under data-parallel attention. It has its own requests, and shares only the experts."""

import asyncio
from concurrent.futures import Future
from functools import partial
from typing import Any

from torch import Tensor

from engine.config import EngineConfig
from engine.distributed.all_to_all import AllToAllExperts
from engine.distributed.collectives import ProcessGroup, Rendezvous
from engine.distributed.expert_parallel import ExpertPlacement
from engine.distributed.messages import CutSteps
from engine.distributed.microbatch import Microbatches
from engine.distributed.rank_shard import RankShard
from engine.errors import EngineError
from engine.models.architecture import Architecture
from engine.models.layout import PageLayout
from engine.models.model import Model, ModelInputs, Regions
from engine.protocol import messages as m
from engine.worker.executor import Executor
from engine_kernels.ops import Ops


class DataParallelShard(RankShard):
    """All but the experts is whole, so its pages are those of a single device."""

    has_own_requests = True

    def __init__(self, config: EngineConfig, ops: Ops, rendezvous: Rendezvous) -> None:
        super().__init__(config, ops, rendezvous)
        self.in_halves = config.enable_microbatch
        """Whether all ranks run the next step as two microbatches. The profile run is one such."""
        self._microbatches, self._expert_layers = Microbatches(ops), list[AllToAllExperts]()
        group = ProcessGroup(rendezvous, "experts", range(self.world_size), ops.device)
        self.placement = ExpertPlacement(config, ops, group, self._add_experts)

    def check(self, arch: Architecture) -> None:
        super().check(arch)
        if not arch.experts:
            raise EngineError("enable_dp_attention needs a model with experts: use dp instead")

    def forward(self, model: Model, inputs: ModelInputs, regions: Regions) -> Tensor:
        if not self.in_halves:
            return model.forward(inputs, regions)
        forward = partial(model.forward, regions=regions)
        return self._microbatches.forward_in_halves(forward, inputs, self._serve_experts)

    def idle_step(self) -> None:
        """Run only the experts, on the other ranks' tokens."""
        with self._ops.deferred():
            if self.in_halves:
                self._microbatches.interleave(self._serve_experts, self._serve_experts)
            else:
                self._serve_experts()

    def describe(self, layout: PageLayout) -> str:
        return layout.describe()

    def _add_experts(self, *parts: Any) -> AllToAllExperts:
        self._expert_layers.append(AllToAllExperts(self._microbatches, *parts))
        return self._expert_layers[-1]

    def _serve_experts(self) -> None:
        for layer in self._expert_layers:
            layer.serve_others()


class DataParallelExecutor(Executor):
    """Takes part in every step of the ranks. With an empty plan, it runs only the experts."""

    def __init__(self, shard: DataParallelShard, *parts: Any) -> None:
        super().__init__(*parts)
        self._shard = shard

    async def _handle(self, message: m.ToExecutor | CutSteps) -> None:
        match message:
            case CutSteps(in_halves):
                self._runner.compute(partial(setattr, self._shard, "in_halves", in_halves))
            case m.StepPlan([], []):
                step, earlier = self._runner.compute(self._shard.idle_step), self._last_report
                self._last_report = self._tasks.create_task(self._report_idle(step, earlier))
            case _:
                await super()._handle(message)

    async def _report_idle(self, step: Future[float], earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        self._scheduler.send(m.StepResult([], [], await asyncio.wrap_future(step)))
