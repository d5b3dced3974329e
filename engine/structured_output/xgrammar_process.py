"""Compiling for xgrammar in a child process, since xgrammar itself cannot be interrupted."""

import asyncio
import hashlib
from dataclasses import dataclass
from typing import Any

import msgspec

from engine.errors import EngineError, Overloaded, Unavailable
from engine.ipc.child import Child
from engine.ipc.mailbox import Mailbox
from engine.protocol.grammar import CompiledGrammar, Vocabulary, refusal
from engine.structured_output.cache import SizedCache

MAX_WAITING = 256
START_SECONDS = 300.0
_MAIN = "engine.structured_output.xgrammar_main"

_CACHE_BYTES = 64 << 20


class Setup(msgspec.Struct):
    """The process's first message. Each later one is a structural tag, as JSON."""

    vocabulary: Vocabulary
    seconds: float
    memory: int


class Answer(msgspec.Struct):
    data: bytes = b""
    fault: str | None = None


@dataclass
class _Job:
    task: "asyncio.Task[bytes]"
    callers: int = 0


class XgrammarProcess:
    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        seconds: float = 20.0,
        memory: int = 2 << 30,
    ) -> None:
        self._setup = Setup(vocabulary, seconds, memory)
        self._cache: SizedCache[bytes] = SizedCache(_CACHE_BYTES)
        self._jobs: dict[bytes, _Job] = {}
        self._turn = asyncio.Lock()
        self._child: Child | None = None
        self._inbox: Mailbox[Any] = Mailbox()
        self._closed = False

    async def compile(self, source: bytes) -> CompiledGrammar:
        """Compile a structural tag, given as JSON. Callers with the same tag share one job."""
        key = hashlib.sha256(source).digest()
        data = self._cache.get(key) or await self._join(key, source)
        return CompiledGrammar("xgrammar", key, data)

    async def close(self) -> None:
        self._closed = True
        tasks = [job.task for job in self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._stop()

    async def _join(self, key: bytes, source: bytes) -> bytes:
        if self._closed:
            raise Unavailable("the engine has stopped")
        if key not in self._jobs:
            if len(self._jobs) >= MAX_WAITING:
                raise Overloaded("too many grammars are waiting to be compiled")
            task = asyncio.create_task(self._run(key, source))
            task.add_done_callback(lambda _: task.cancelled() or task.exception())  # if none waits
            self._jobs[key] = _Job(task)
        job = self._jobs[key]
        job.callers += 1
        try:
            await asyncio.wait([job.task])  # which leaves the task running if this is cancelled
        finally:
            job.callers -= 1
        if job.task.cancelled():
            raise Unavailable("the engine has stopped")
        return job.task.result()

    async def _run(self, key: bytes, source: bytes) -> bytes:
        try:
            async with self._turn:
                if not self._jobs[key].callers:
                    return b""
                data = await self._build(await self._running_child(), source)
                self._cache.put(key, data, len(data))
                return data
        finally:
            del self._jobs[key]

    async def _running_child(self) -> Child:
        if self._child and self._child.alive:
            return self._child
        await self._stop()
        fault = "it died"
        try:
            self._inbox = Mailbox()
            child = self._child = await Child.spawn(_MAIN, Answer, self._inbox)
            answer = await self._ask(child, self._setup, START_SECONDS)
            if answer and not answer.fault:
                return child
            fault = str(answer.fault) if answer else fault
        except OSError as error:
            fault = repr(error)
        await self._stop()
        raise EngineError(f"the grammar compiler could not start: {fault}")

    async def _build(self, child: Child, source: bytes) -> bytes:
        try:
            answer = await self._ask(child, source, self._setup.seconds)
        except TimeoutError:
            await self._stop()
            raise refusal(f"the grammar took over {self._setup.seconds:g} s to compile") from None
        if answer is None:
            await self._stop()
            raise refusal("the grammar is too large or too deeply nested: its compiler died")
        if answer.fault:
            raise refusal(answer.fault)
        return answer.data

    async def _ask(self, child: Child, question: Setup | bytes, seconds: float) -> Answer | None:
        """Send one message and wait for its answer. None if the process has died."""
        child.send(question)
        answer, *_ = await asyncio.wait_for(self._inbox.receive(), seconds)
        return answer if isinstance(answer, Answer) else None

    async def _stop(self) -> None:
        if self._child:
            await self._child.stop(grace=0)
            self._child = None
