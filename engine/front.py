"""The engine's front: it starts the core, and is how callers reach the actors. Internal."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from engine import messages as m
from engine.actors.mailbox import Mailbox
from engine.actors.supervisor import CoreProcess
from engine.config import EngineConfig
from engine.errors import EngineError
from engine.models.files import locate
from engine.params import SamplingParams
from engine.results import Delta, join
from engine.text.actor import TokenizerActor
from engine.text.codec import Codec, NoCodec, has_tokenizer
from engine.text.intake import Intake, Prompt, configured_end_tokens

log = logging.getLogger("kvtier")


class Front:
    def __init__(
        self, intake: Intake, codec: Codec, core: m.Ready, actor: TokenizerActor, inbox: Mailbox
    ) -> None:
        self.codec = codec
        self.max_model_len = core.max_model_len
        self._intake = intake
        self._actor = actor
        self._inbox = inbox
        self._ids = itertools.count()

    @property
    def healthy(self) -> bool:
        return self._actor.alive

    async def prepare(self, prompt: Prompt, params: SamplingParams) -> m.Submit:
        """Tokenize and check a request, off the event loop. Raises InvalidRequest."""
        return await asyncio.to_thread(self._intake.prepare, next(self._ids), prompt, params)

    async def stream(self, submit: m.Submit) -> AsyncGenerator[Delta, None]:
        """Close this to abort. A reader that falls behind gets what it missed as one delta."""
        with self._call(submit) as answers:
            while True:
                batch = await answers.receive()
                if deltas := [answer for answer in batch if isinstance(answer, Delta)]:
                    yield join(deltas)
                if isinstance(batch[-1], EngineError):
                    raise batch[-1]
                if deltas[-1].finish_reason:
                    return

    async def generate(self, submit: m.Submit) -> Delta:
        return join([delta async for delta in self.stream(submit)])

    async def stats(self) -> m.Stats:
        return (await self._ask(m.GetStats(next(self._ids)))).stats

    async def clear_cache(self) -> None:
        if (await self._ask(m.Clear(next(self._ids)))).failed:
            raise EngineError("memory was cleared, but the disk cache could not be: see the log")

    async def _ask(self, question: m.Question) -> Any:
        with self._call(question) as answers:
            (answer,) = await answers.receive()
        if isinstance(answer, EngineError):
            raise answer
        return answer

    @contextlib.contextmanager
    def _call(self, request: m.Submit | m.Question) -> Iterator[Mailbox[Any]]:
        answers: Mailbox[Any] = Mailbox()
        self._inbox.send(m.Call(request, answers))
        try:
            yield answers
        finally:
            self._inbox.send(m.Abort(request.request))


@contextlib.asynccontextmanager
async def open_front(config: EngineConfig) -> AsyncIterator[Front]:
    """Start an engine. Leaving the block waits for pending writes to reach the disk."""
    inbox: Mailbox[m.ToTokenizer] = Mailbox()
    core = await CoreProcess.spawn(inbox)  # first, so that it imports torch while the rest goes on
    running = None
    try:
        folder = await asyncio.to_thread(locate, config.model, config.load_format != "dummy")
        core.link.send(m.Start(config, str(folder)))
        loading = asyncio.create_task(asyncio.to_thread(_load_codec, config, folder))
        try:
            ready = await _wait_until_ready(inbox)
        finally:  # if both fail, the model's fault is the one to report
            await asyncio.gather(loading, return_exceptions=True)
        codec = loading.result()
        for line in ready.summary:
            log.info("%s", line)
        actor = TokenizerActor(codec, core.link, ready.max_num_seqs + config.max_queued)
        intake = Intake(codec, configured_end_tokens(folder), ready)
        running = asyncio.create_task(actor.run(inbox))
        yield Front(intake, codec, ready, actor, inbox)
    finally:
        await core.stop(flush=running is not None)
        if running:
            running.cancel()


def _load_codec(config: EngineConfig, folder: Path) -> Codec:
    if config.tokenizer:
        return Codec(locate(config.tokenizer, weights=False))
    return (
        NoCodec() if config.load_format == "dummy" and not has_tokenizer(folder) else Codec(folder)
    )


async def _wait_until_ready(inbox: Mailbox[m.ToTokenizer]) -> m.Ready:
    first, *rest = await inbox.receive()
    for message in rest:
        inbox.send(message)
    if isinstance(first, m.Ready):
        return first
    raise EngineError(
        first.reason if isinstance(first, m.Failed) else "the core died while loading"
    )
