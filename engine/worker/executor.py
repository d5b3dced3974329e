"""The executor actor: it receives the scheduler's plans, and runs them on the model runner."""

import asyncio
from concurrent.futures import Future

from engine.errors import EngineError
from engine.ipc.mailbox import Address, Mailbox
from engine.protocol import messages as m
from engine.worker.control import WorkerControl
from engine.worker.model_runner import ModelRunner
from engine.worker.profiling import Profiler
from engine.worker.request_states import Needs
from engine.worker.sample.token_masks import TokenMasks
from engine.worker.spec_decode.speculator import SpeculatorBase
from engine.worker.step import Step


class Executor:
    """Launches each plan as it comes, and reports results in the same order."""

    def __init__(
        self,
        runner: ModelRunner,
        control: WorkerControl,
        scheduler: Address[m.FromExecutor],
        frontend: Address[m.Profile | m.Command],
        speculator: SpeculatorBase | None = None,
    ) -> None:
        self._runner, self._control = runner, control
        self._scheduler, self._frontend = scheduler, frontend
        self._profiler = Profiler()
        self._speculator = speculator or SpeculatorBase()
        self._tasks = asyncio.TaskGroup()
        self._masks = TokenMasks(scheduler, self._tasks, self._speculator)
        self._last_report: asyncio.Task[None] | None = None

    async def run(self, inbox: Mailbox[m.ToExecutor]) -> None:
        async with self._tasks:
            while True:
                for message in await inbox.receive():
                    await self._handle(message)

    async def _handle(self, message: m.ToExecutor) -> None:
        match message:
            case m.StepPlan():
                self._runner.requests.update(message)
                drafts = await self._speculator.draft(message, self._last_report)
                parts = await self._launch(step := self._runner.stage(message, drafts))
                self._speculator.launched(step)
                report = self._report(step, parts, self._last_report)
                self._last_report = self._tasks.create_task(report)
            case m.AddRequest(submit):
                self._speculator.add_request(submit)
                self._masks.add_request(submit)
            case m.Finished(request_ids):
                self._runner.requests.forget(request_ids)
                for request_id in request_ids:
                    self._speculator.remove_request(request_id)
                    self._masks.remove_request(request_id)
                    self._runner.pooling.remove_request(request_id)
            case m.ClearCache():
                self._speculator.clear()
            case m.Profile():
                await self._profiler.switch(message, self._runner.compute)
                self._frontend.send(message)
            case m.Command():
                await self._execute(message)

    async def _launch(self, step: Step) -> list[Future[float]]:
        if Needs.MASK not in step.needs:
            return [self._runner.run(step)]
        # Masks depend on the last step's tokens. They are filled while the forward pass runs.
        forward = self._runner.forward(step)
        if self._last_report:
            await self._last_report
        self._masks.fill(step, self._runner.sampler.host_masks)
        return [forward, self._runner.sample(step)]

    async def _report(
        self, step: Step, parts: list[Future[float]], earlier: asyncio.Task[None] | None
    ) -> None:
        await asyncio.wrap_future(parts[-1])
        if earlier:
            await earlier
        await self._runner.departing.end(step.departing)
        result = step.finish(sum(part.result() for part in parts))
        self._masks.accept(step, result)
        self._speculator.observe(step, result)
        self._scheduler.send(result)

    async def _execute(self, command: m.Command) -> None:
        if self._last_report:
            await self._last_report
        await self._speculator.drain()
        try:
            await asyncio.to_thread(self._control.execute, command.action)
        except EngineError as error:
            command.error = str(error)
        command.worker_state = self._control.worker_state()
        self._scheduler.send(m.WeightsChanged(self._control.root, self._control.weights))
        self._frontend.send(command)
