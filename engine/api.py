"""The engine as a Python class."""

import contextlib
import os
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

import msgspec

from engine.config import make_config
from engine.errors import InvalidRequest, Unavailable
from engine.frontend.audio.files import Audio
from engine.frontend.primary import PrimaryFrontend
from engine.frontend.prompts import Prompt
from engine.frontend.startup import open_frontend
from engine.frontend.weight_sync import WeightSource
from engine.protocol.params import SamplingParams, without_reply
from engine.protocol.results import Delta, Ranked
from engine.protocol.speech import Transcription, TranscriptionParams


class Engine:
    """A model and its caches, for the length of an `async with` block.

    `model` is a hub id or a folder. `settings` are the flags of `serve`, with underscores. A prompt
    is text, a list of token ids, a list of chat messages, a `Chat` with tools, or embeddings.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._config = make_config(model=model, **settings)
        self._stack = contextlib.AsyncExitStack()
        self._started: PrimaryFrontend | None = None

    async def __aenter__(self) -> Self:
        self._started = await self._stack.enter_async_context(open_frontend(self._config))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._started = None
        await self._stack.aclose()

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """Yield the reply as it is generated. Leaving the loop early cancels the request."""
        request = await self._frontend.preprocessor.process(prompt, params or SamplingParams())
        async with contextlib.aclosing(self._frontend.stream(request)) as deltas:
            async for delta in deltas:
                yield delta

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Delta:
        """Generate one complete reply."""
        if params and params.n != 1:
            raise InvalidRequest("generate gives one choice: use generate_all for n above 1", "n")
        return (await self.generate_all(prompt, params))[0]

    async def generate_all(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> list[Delta]:
        """Generate all `n` choices, and return them complete."""
        request = await self._frontend.preprocessor.process(prompt, params or SamplingParams())
        return await self._frontend.generate(request)

    async def warm(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Put a prompt in the cache, under the salt and retention of `params`."""
        await self.generate(prompt, without_reply(params))

    async def embed(self, prompt: Prompt, params: SamplingParams | None = None) -> list[float]:
        """The prompt's embedding, pooled and scaled as the model's files ask."""
        (result,) = await self._frontend.pool("embed", [prompt], params)
        return result.pooled

    async def score(self, prompt: Prompt, params: SamplingParams | None = None) -> list[float]:
        """The output of a reward or classification head: one number for each label."""
        (result,) = await self._frontend.pool("score", [prompt], params)
        return result.pooled

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        params: SamplingParams | None = None,
        *,
        top_n: int | None = None,
        instruction: str | None = None,
    ) -> list[Ranked]:
        """The index and score of each document, or of the `top_n`, most relevant first."""
        return await self._frontend.rerank(query, documents, params, top_n, instruction)

    async def transcribe(
        self, audio: Audio, params: TranscriptionParams | None = None
    ) -> Transcription:
        """The speech in an audio file, which is given as its bytes or its path."""
        return await self._frontend.transcriber.transcribe(audio, params)

    async def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, replace: bool = False
    ) -> None:
        """Serve the PEFT adapter in a folder, or at a hub id, to requests that name it."""
        await self._frontend.adapters.load(name, os.fspath(path), replace)

    async def unload_adapter(self, name: str) -> None:
        """Stop serving an adapter. Requests that already use it finish with it."""
        self._frontend.adapters.unload(name)

    async def update_weights(self, source: WeightSource, *, version: str | None = None) -> str:
        """Replace some weights or all, once the replies under way have ended. Returns the version.

        `source` is a safetensors file or folder, named tensors, or a `Broadcast`.
        """
        return await self._frontend.weight_sync.update(source, version)

    async def pause(self) -> None:
        """Make new requests wait for `resume`, and return once those under way have ended."""
        await self._frontend.weight_sync.pause()

    async def resume(self) -> None:
        await self._frontend.weight_sync.resume()

    async def sleep(self) -> None:
        """Give the device's memory back until `wake`. The host and disk tiers keep their pages."""
        await self._frontend.weight_sync.sleep()

    async def wake(self) -> None:
        await self._frontend.weight_sync.wake()

    async def clear_cache(self) -> None:
        """Empty every tier. On disk that includes the pages of other models."""
        await self._frontend.clear_cache()

    async def erase_cache(self, cache_salt: str) -> None:
        """Remove the pages of one `cache_salt` from every tier, for every model."""
        await self._frontend.clear_cache(cache_salt or "")

    async def stats(self) -> dict[str, Any]:
        """What `GET /stats` gives."""
        return msgspec.to_builtins(await self._frontend.stats())

    @property
    def _frontend(self) -> PrimaryFrontend:
        if self._started is None:
            raise Unavailable("the engine is not running: use it in an `async with` block")
        return self._started
