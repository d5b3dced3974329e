"""The engine as a synchronous class, for scripts and notebooks."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from numbers import Integral
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from engine.api import Engine
from engine.errors import InvalidRequest, Overloaded, Unavailable
from engine.frontend.audio.files import Audio
from engine.frontend.prompts import Prompt
from engine.models.progress import Progress
from engine.protocol.chat import Chat
from engine.protocol.params import SamplingParams
from engine.protocol.results import Delta, Ranked
from engine.protocol.speech import Transcription, TranscriptionParams

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None

_MOST_IN_FLIGHT = 512
_MOST_CLIPS_IN_FLIGHT = 16


class LLM:
    """`model` and `settings` are those of `Engine`, which runs on a thread of its own.

    Each method takes one prompt or a list of them, with one `SamplingParams` for all or one for
    each, and returns a list in the same order. Ctrl-C stops the work and leaves the engine usable.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine = Engine(model, **settings)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="kvtier", daemon=True).start()
        self.close = weakref.finalize(self, _stop, self._engine, self._loop, os.getpid())
        # So that pending pages reach the disk. Stopping needs thread pools, which refuse work by
        # the time that `atexit` runs. This is the hook that closes them, and it runs ours first.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]
        try:
            _run(self._engine.__aenter__(), self._loop)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, use_tqdm: bool = True
    ) -> list[Delta]:
        """The reply to each prompt: text, token ids, a list of messages, or a `Chat`."""
        return self._map(self._engine.generate, prompts, params, use_tqdm)

    def generate_all(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, use_tqdm: bool = True
    ) -> list[list[Delta]]:
        """The `n` choices for each prompt."""
        return self._map(self._engine.generate_all, prompts, params, use_tqdm)

    def chat(
        self, chats: Prompt | Sequence[Prompt], params: Params = None, *, use_tqdm: bool = True
    ) -> list[Delta]:
        """As `generate`, but each prompt must be a list of messages or a `Chat`."""
        for chat in _as_list(chats):
            if not (isinstance(chat, Chat) or _starts_with(chat, Mapping)):
                message = f"a chat is a list of messages or a Chat, not {type(chat).__name__}"
                raise InvalidRequest(message, "chats")
        return self.generate(chats, params, use_tqdm=use_tqdm)

    def embed(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, use_tqdm: bool = True
    ) -> list[list[float]]:
        return self._map(self._engine.embed, prompts, params, use_tqdm)

    def score(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, use_tqdm: bool = True
    ) -> list[list[float]]:
        return self._map(self._engine.score, prompts, params, use_tqdm)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        params: SamplingParams | None = None,
        *,
        top_n: int | None = None,
        instruction: str | None = None,
    ) -> list[Ranked]:
        """As `Engine.rerank`, for one query."""
        self._check_open()
        ranking = self._engine.rerank(
            query, documents, params, top_n=top_n, instruction=instruction
        )
        return _run(ranking, self._loop)

    def transcribe(
        self,
        audio: Audio | Sequence[Audio],
        params: TranscriptionParams | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[Transcription]:
        """The speech in one audio file or in each of a list, given as bytes or as paths."""
        self._check_open()
        clips = list(audio) if isinstance(audio, list | tuple) else [audio]
        with Progress(total=len(clips), unit="clip", disable=not use_tqdm) as progress:
            each, call = [params] * len(clips), self._engine.transcribe
            work = _gather(call, clips, each, progress.update, "clip", _MOST_CLIPS_IN_FLIGHT)
            return _run(work, self._loop)

    def _check_open(self) -> None:
        if not self.close.alive:
            raise Unavailable("the engine has been closed")

    def _map(
        self, call: Callable[..., Awaitable[T]], given: Any, params: Params, use_tqdm: bool
    ) -> list[T]:
        self._check_open()
        prompts = _as_list(given)
        each = [
            replace(one, cache_hint=one.cache_hint or "one_off")
            for one in _params_for_each(params, len(prompts))
        ]
        with Progress(total=len(prompts), unit="prompt", disable=not use_tqdm) as progress:
            return _run(_gather(call, prompts, each, progress.update), self._loop)


async def _gather(
    call: Callable[..., Awaitable[T]],
    prompts: Sequence[object],
    params: Sequence[object],
    on_done: Callable[[], object],
    noun: str = "prompt",
    most_in_flight: int = _MOST_IN_FLIGHT,
) -> list[T]:
    results: dict[int, T] = {}
    indices = iter(range(len(prompts)))

    async def work() -> None:
        for index in indices:
            while index not in results:
                try:
                    results[index] = await call(prompts[index], params[index])
                except Overloaded:  # our own earlier prompts fill the queue
                    await asyncio.sleep(0.1)
                except InvalidRequest as error:
                    raise type(error)(f"{noun} {index}: {error}", error.param, error.code) from None
            on_done()

    workers = [asyncio.create_task(work()) for _ in prompts[:most_in_flight]]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in range(len(prompts))]


def _as_list(given: Any) -> list[Prompt]:
    if isinstance(given, str | Chat) or _starts_with(given, Integral | Mapping):
        return [given]
    if isinstance(given, bytes | Mapping) or not hasattr(given, "__iter__"):
        kinds = "text, token ids, messages, a Chat, or a list of those"
        raise InvalidRequest(f"prompts must be {kinds}, not {type(given).__name__}", "prompts")
    return list(given)


def _starts_with(given: object, kind: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], kind)


def _params_for_each(params: Params, count: int) -> list[SamplingParams]:
    each = list(params) if isinstance(params, list | tuple) else [params] * count
    for one in each:
        if not isinstance(one, SamplingParams | None):
            message = f"params must be SamplingParams or a list of them, not {type(one).__name__}"
            raise InvalidRequest(message, "params")
    if len(each) != count:
        raise InvalidRequest(f"there are {count} prompts and {len(each)} params", "params")
    return [one or SamplingParams() for one in each]  # type: ignore[misc]


def _run(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()


def _stop(engine: Engine, loop: asyncio.AbstractEventLoop, pid: int) -> None:
    if os.getpid() != pid:  # a fork, such as a DataLoader's worker, has no thread for the loop
        return
    stopping = asyncio.run_coroutine_threadsafe(engine.__aexit__(), loop)
    stopping.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if threading.current_thread().name != "kvtier":  # where the collector may call this
        stopping.result()
