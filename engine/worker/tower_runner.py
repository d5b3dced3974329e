"""Running a worker's vision or audio tower outside its steps, on a thread of its own."""

import asyncio
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from engine.ipc.mailbox import Address
from engine.multimodal.tower import CachedTower
from engine.protocol import messages as m
from engine.protocol.towers import Embedded, TowerInput
from engine.worker.model_runner import ModelRunner
from engine.worker.turns import Turns

log = logging.getLogger("kvtier")

_PROGRESS_SECONDS = 0.1


class _Cancelled(BaseException):
    """Not an Exception, which the tower's own code might catch."""


class TowerRunner:
    """It stands between the scheduler and the executor, and passes on all but the tower's plans.

    Inputs are encoded one at a time, in order. Those that are cached do not wait for them.
    """

    def __init__(
        self,
        tower: CachedTower,
        runner: ModelRunner,
        executor: Address[m.ToExecutor],
        scheduler: Address[m.FromExecutor],
    ) -> None:
        self._tower, self._device = tower, runner.device
        self._executor, self._scheduler = executor, scheduler
        self._turns = Turns(runner.compute)
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "kvtier-tower")
        self._tasks: set[asyncio.Task[None]] = set()
        self._wanted: dict[int, TowerInput] = {}
        self._turn_seconds = self._reported_at = 0.0

    def to_executor(self, message: m.ToExecutor) -> None:
        if isinstance(message, m.TowerPlan):
            return self._start(message)
        if isinstance(message, m.StepPlan):
            self._turns.on_step_planned()
        elif isinstance(message, m.ClearCache):
            self._clear()
        return self._executor.send(message)

    def to_scheduler(self, message: m.FromExecutor) -> None:
        if isinstance(message, m.StepResult):
            self._turns.on_step_reported()
        self._scheduler.send(message)

    def close(self) -> None:
        self._wanted.clear()
        self._turns.close()
        for task in self._tasks:
            task.cancel()
        self._thread.shutdown(wait=False)

    def _clear(self) -> None:
        """Whichever tenant is meant, since embeddings can be computed again."""
        for wanted in self._wanted.values():
            wanted.private_seed = wanted.private_seed or secrets.randbits(63)
        self._tower.clear()

    def _start(self, plan: m.TowerPlan) -> None:
        self._turn_seconds = plan.turn_seconds
        for number in plan.cancelled:
            self._wanted.pop(number, None)
        for each in plan.inputs:
            self._wanted[each.number] = each
            self._tasks.add(task := asyncio.create_task(self._answer(each)))
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, wanted: TowerInput) -> None:
        result = m.TowerResult(wanted.number, [])
        try:
            found = await asyncio.to_thread(self._tower.look_up, wanted)
            if found is None:
                found = await self._loop.run_in_executor(self._thread, self._encode, wanted)
            result.embedded = found
        except Exception as error:  # a tower is someone else's code, and may raise anything
            log.exception("A prompt could not be embedded")
            result.error = f"the prompt could not be embedded: {error}"
        self._wanted.pop(wanted.number, None)
        self._scheduler.send(result)

    def _encode(self, wanted: TowerInput) -> list[Embedded]:
        def pause() -> None:
            if wanted.number not in self._wanted:
                raise _Cancelled
            if time.perf_counter() - self._reported_at >= _PROGRESS_SECONDS:
                self._report_progress()
            if self._tower.placement.shares_device:
                self._turns.pause(self._turn_seconds)

        if wanted.number not in self._wanted:
            return []
        self._reported_at = time.perf_counter()
        try:
            with self._device.all_threads():
                return self._tower.encode(wanted, pause)
        except _Cancelled:
            return []
        finally:
            self._turns.end()
            self._report_progress()

    def _report_progress(self) -> None:
        before, self._reported_at = self._reported_at, time.perf_counter()
        progress = m.TowerProgress(self._reported_at - before)
        self._loop.call_soon_threadsafe(self._scheduler.send, progress)
