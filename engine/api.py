"""The engine as a Python class."""

import contextlib
import os
from collections.abc import AsyncGenerator
from typing import Any, Self

import msgspec

from engine.config import make_config
from engine.errors import InvalidRequest, Unavailable
from engine.front import Front, open_front
from engine.params import SamplingParams
from engine.results import Delta
from engine.text.prompts import Prompt


class Engine:
    """A model and its caches, for the length of an `async with` block.

    `model` is a hub id or a folder. `settings` are the flags of `serve`, with underscores. A prompt
    is text, a list of token ids, a list of chat messages, or a `Chat` with tools.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._config = make_config(model=model, **settings)
        self._stack = contextlib.AsyncExitStack()
        self._started: Front | None = None

    async def __aenter__(self) -> Self:
        self._started = await self._stack.enter_async_context(open_front(self._config))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._started = None
        await self._stack.aclose()

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """The reply as it is made. Leaving the loop early cancels the request."""
        job = await self._front.prepare(prompt, params or SamplingParams())
        async with contextlib.aclosing(self._front.stream(job)) as deltas:
            async for delta in deltas:
                yield delta

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Delta:
        """The whole reply."""
        if params and params.n != 1:
            raise InvalidRequest("generate gives one choice: use generate_all for n above 1", "n")
        return (await self.generate_all(prompt, params))[0]

    async def generate_all(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> list[Delta]:
        """Each of the `n` choices, whole."""
        return await self._front.generate(
            await self._front.prepare(prompt, params or SamplingParams())
        )

    async def warm(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Put a prompt in the cache, under the salt and retention of `params`."""
        await self.generate(
            prompt, msgspec.structs.replace(params or SamplingParams(), max_tokens=0)
        )

    async def clear_cache(self) -> None:
        """Empty every tier. On disk that includes the pages of other models."""
        await self._front.clear_cache()

    async def stats(self) -> dict[str, Any]:
        """What `GET /stats` gives."""
        return msgspec.to_builtins(await self._front.stats())

    @property
    def _front(self) -> Front:
        if self._started is None:
            raise Unavailable("the engine is not running: use it in an `async with` block")
        return self._started
