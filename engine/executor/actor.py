"""The executor's actor."""

import asyncio
from concurrent.futures import Future

from engine import messages as m
from engine.actors.mailbox import Address, Mailbox
from engine.errors import EngineError
from engine.executor.profiling import Profiler
from engine.executor.runner import Runner
from engine.executor.steering import Steerer, Steerers
from engine.executor.step import Step
from engine.executor.steward import Steward


class Executor:
    """Launches each plan as it comes, and reports results in the same order."""

    def __init__(
        self,
        runner: Runner,
        steward: Steward,
        scheduler: Address[m.FromExecutor],
        front: Address[m.Profile | m.Command],
    ) -> None:
        self._front = front
        self._profiler = Profiler()
        self._runner = runner
        self._steward = steward
        self._scheduler = scheduler
        self._factory = Steerers()
        self._preparing: dict[int, asyncio.Task[None]] = {}
        self._steerers: dict[int, Steerer] = {}
        self._last_report: asyncio.Task[None] | None = None

    async def run(self, inbox: Mailbox[m.ToExecutor]) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for message in await inbox.receive():
                    match message:
                        case m.StepPlan(chunks):
                            step = self._runner.stage(chunks)
                            parts = await self._launch(step)
                            self._last_report = tasks.create_task(self._report(step, parts))
                        case m.Prepare(submit):
                            self._preparing[submit.request] = tasks.create_task(
                                self._prepare(submit)
                            )
                        case m.Profile():
                            await self._profile(message)
                        case m.Command():
                            await self._obey(message)
                        case m.Forget(requests):
                            for request in requests:
                                self._preparing.pop(request).cancel()
                                self._steerers.pop(request, None)

    async def _launch(self, step: Step) -> list[Future[float]]:
        if step.is_plain:
            return [self._runner.run(step)]
        # Edits depend on the last step's tokens. They are made while the forward pass runs.
        forward = self._runner.forward(step)
        if self._last_report:
            await self._last_report
        edits = self._runner.new_edits()
        for row, chunk in enumerate(step.sampling):
            if steerer := self._steerers.get(chunk.request):
                try:
                    steerer.write(edits, row)
                except (EngineError, RuntimeError) as error:  # xgrammar raises the second
                    step.errors[chunk.request] = str(error)
        return [forward, self._runner.sample(step, edits)]

    async def _report(self, step: Step, parts: list[Future[float]]) -> None:
        await asyncio.wrap_future(parts[-1])
        seconds = sum(part.result() for part in parts)
        sampled, scored = step.results()
        if self._steerers:
            for chunk, token in zip(step.sampling, sampled, strict=True):
                if steerer := self._steerers.get(chunk.request):
                    steerer.accept(token.token_id)
        self._scheduler.send(
            m.StepResult(sampled, scored, seconds, step.errors, step.reports.read())
        )

    async def _prepare(self, submit: m.Submit) -> None:
        assert submit.recipe.steering
        try:
            self._steerers[submit.request] = await self._factory.make(
                submit, submit.recipe.steering
            )
        except Exception as error:
            self._scheduler.send(m.Prepared(submit.request, f"the grammar did not load: {error}"))
        else:
            self._scheduler.send(m.Prepared(submit.request))

    async def _obey(self, command: m.Command) -> None:
        if self._last_report:
            await self._last_report
        try:
            await asyncio.to_thread(self._steward.obey, command.order)
        except EngineError as error:
            command.error = str(error)
        command.holdings = self._steward.holdings()
        self._scheduler.send(m.Rebased(self._steward.root, self._steward.weights))
        self._front.send(command)

    async def _profile(self, message: m.Profile) -> None:
        switch = self._profiler.start if message.start else self._profiler.stop
        try:
            await asyncio.wrap_future(self._runner.compute(switch))
            message.trace_file = self._profiler.trace_file
        except (EngineError, OSError, RuntimeError) as error:
            message.error = str(error)
        self._front.send(message)
