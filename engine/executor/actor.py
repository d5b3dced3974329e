"""The executor's actor."""

import asyncio
from concurrent.futures import Future

from engine.actors.mailbox import Address, Mailbox
from engine.executor.inputs import Staged
from engine.executor.runner import Runner
from engine.messages import StepPlan, StepResult


async def run_executor(
    runner: Runner, inbox: Mailbox[StepPlan], scheduler: Address[StepResult]
) -> None:
    """Launches each plan as it comes, and reports results in the same order."""
    launched: Mailbox[tuple[Future[float], Staged]] = Mailbox()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_report(launched, scheduler))
        while True:
            for plan in await inbox.receive():
                launched.send(runner.launch(plan.chunks))


async def _report(
    launched: Mailbox[tuple[Future[float], Staged]], scheduler: Address[StepResult]
) -> None:
    while True:
        for done, staged in await launched.receive():
            seconds = await asyncio.wrap_future(done)
            scheduler.send(StepResult(*staged.results(), seconds))
