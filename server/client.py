"""`Client` calls a kvtier server with the methods of `Engine`. Nothing else here is public."""

import asyncio
import contextlib
import copy
import functools
import json
import os
import random
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Self, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec

from engine import Broadcast, Chat, Delta, SamplingParams, Transcription, TranscriptionParams
from engine.errors import EngineError, InvalidRequest, Overloaded, Unavailable
from engine.frontend.audio.files import Audio, read_audio
from engine.frontend.pooling_processor import check_ranking
from engine.frontend.prompt_embeds import are_embeddings
from engine.frontend.prompts import Prompt
from engine.frontend.weight_sync import WeightSource
from engine.protocol.params import checked_params, without_reply
from engine.protocol.results import Pooled, Ranked, join_choices
from engine.validation import checked

__all__ = ["Client"]

T = TypeVar("T")
Body = bytes | aiohttp.Payload | None
"""JSON, a form, or nothing."""

_FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_RETRY_AFTER = 0.25, 8.0, 60.0


class Client:
    """The server at `url`, for the length of an `async with` block.

    Its methods do what those of `Engine` do, and are documented there. `admin_key` is for the calls
    that change the server. A call that gets 429 or 503 is retried up to `max_retries` times, but
    never once its reply has begun. `timeout` is the most seconds to wait for a connection or for a
    reply's next piece, and None waits for ever.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        max_retries: int = 5,
        timeout: float | None = None,
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise EngineError(f"bad setting: url: {url!r} does not start with http:// or https://")
        if timeout is not None and not timeout > 0:
            raise EngineError("bad setting: timeout: give more than 0 seconds, or None")
        self._url = url.rstrip("/").removesuffix("/v1")  # as OpenAI's clients are given it
        self._keys = {"api_key": api_key, "admin_key": admin_key}
        self._max_retries = max_retries
        self._timeout = timeout
        self._model: str | None = None
        self._session: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        # Left to itself, aiohttp holds back all but 100 requests and ends each after 5 minutes.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(connect=self._timeout, sock_read=self._timeout),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def with_model(self, name: str) -> Self:
        """A client for one of the server's models. It shares any connections that are open."""
        other = copy.copy(self)
        other._model = name
        return other

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        params = params or SamplingParams()
        body, unfinished = _encode(prompt, params, model=self._model), params.n
        async with (
            self._call("POST", "/native/generate", body) as response,
            contextlib.aclosing(_events(response.content)) as events,
        ):
            async for event in events:
                delta = _delta(event)
                unfinished -= delta.finish_reason is not None
                yield delta
        if unfinished:
            raise Unavailable(f"the reply from {self._url} was cut short")

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Delta:
        if params and params.n != 1:
            raise InvalidRequest("generate gives one choice: use generate_all for n above 1", "n")
        return (await self.generate_all(prompt, params))[0]

    async def generate_all(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> list[Delta]:
        return join_choices([delta async for delta in self.stream(prompt, params)])

    async def warm(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        await self.generate(prompt, without_reply(params))

    async def embed(self, prompt: Prompt, params: SamplingParams | None = None) -> list[float]:
        return (await self._pool(Pooled, prompt, params, pool="embed")).pooled

    async def score(self, prompt: Prompt, params: SamplingParams | None = None) -> list[float]:
        return (await self._pool(Pooled, prompt, params, pool="score")).pooled

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        params: SamplingParams | None = None,
        *,
        top_n: int | None = None,
        instruction: str | None = None,
    ) -> list[Ranked]:
        check_ranking(query, documents, top_n)
        fields = {"documents": documents, "top_n": top_n, "instruction": instruction}
        return await self._pool(list[Ranked], query, params, pool="rerank", **fields)

    async def transcribe(
        self, audio: Audio, params: TranscriptionParams | None = None
    ) -> Transcription:
        """A path is read on this machine."""
        params = checked(params or TranscriptionParams(), TranscriptionParams)
        form = aiohttp.FormData({"params": _to_json(params, "prompt").decode()})
        form.add_field("file", await asyncio.to_thread(read_audio, audio), filename="audio")
        if self._model:
            form.add_field("model", self._model)
        async with self._call("POST", "/native/transcribe", form()) as response:
            return msgspec.json.decode(await response.read(), type=Transcription)

    async def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, replace: bool = False
    ) -> None:
        """Load an adapter. `path` is a folder on the server's machine, or a hub id."""
        fields = {"lora_name": name, "lora_path": os.fspath(path), "load_inplace": replace}
        await self._admin_call("/v1/load_lora_adapter", **fields)

    async def unload_adapter(self, name: str) -> None:
        await self._admin_call("/v1/unload_lora_adapter", lora_name=name)

    async def update_weights(self, source: WeightSource, *, version: str | None = None) -> str:
        """`source` is a path on the server's machine, or a `Broadcast`. Returns the version."""
        if isinstance(source, Broadcast):
            fields: dict[str, object] = {"broadcast": source}
        elif isinstance(source, str | os.PathLike):
            fields = {"path": os.fspath(source)}
        else:
            raise InvalidRequest("tensors cannot go over HTTP: give a path or a Broadcast")
        return (await self._admin_call("/admin/weights", version=version, **fields))["version"]

    async def pause(self) -> None:
        await self._admin_call("/admin/pause")

    async def resume(self) -> None:
        await self._admin_call("/admin/resume")

    async def sleep(self) -> None:
        await self._admin_call("/admin/sleep")

    async def wake(self) -> None:
        await self._admin_call("/admin/wake")

    async def clear_cache(self) -> None:
        await self._admin_call("/admin/cache/clear")

    async def erase_cache(self, cache_salt: str) -> None:
        await self._admin_call("/admin/cache/erase", cache_salt=cache_salt)

    async def stats(self) -> dict[str, Any]:
        query = f"?model={quote(self._model)}" if self._model else ""
        async with self._call("GET", f"/stats{query}") as response:
            return msgspec.json.decode(await response.read(), type=dict[str, Any])

    async def _pool(
        self, reply: type[T], prompt: Prompt, params: SamplingParams | None, **fields: object
    ) -> T:
        body = _encode(prompt, params or SamplingParams(), model=self._model, **fields)
        async with self._call("POST", "/native/generate", body) as response:
            return msgspec.json.decode(await response.read(), type=reply)

    async def _admin_call(self, route: str, /, **fields: object) -> dict[str, Any]:
        async with self._call("POST", route, _to_json(fields, "body"), "admin_key") as response:
            return msgspec.json.decode(await response.read(), type=dict[str, Any])

    @contextlib.asynccontextmanager
    async def _call(
        self, method: str, path: str, body: Body = None, key: str = "api_key"
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, with retries. Leaving the response unread aborts the request."""
        try:
            async with await self._until_accepted(method, path, body, key) as response:
                yield response
        except TimeoutError as error:
            raise Unavailable(f"timed out waiting for {self._url}") from error
        except aiohttp.ClientPayloadError as error:
            raise Unavailable(f"the reply from {self._url} was cut short") from error
        except aiohttp.ClientError as error:
            raise Unavailable(f"the connection to {self._url} failed: {error}") from error
        except msgspec.DecodeError as error:
            raise EngineError(f"the reply from {self._url} is not kvtier's: {error}") from None

    async def _until_accepted(
        self, method: str, path: str, body: Body, key: str
    ) -> aiohttp.ClientResponse:
        headers = {"Content-Type": getattr(body, "content_type", "application/json")}
        if self._keys[key]:
            headers["Authorization"] = f"Bearer {self._keys[key]}"
        url, retries, backoff = self._url + path, 0, _FIRST_BACKOFF
        while self._session:
            response = await self._session.request(method, url, data=body, headers=headers)
            if response.status == 200:
                return response
            async with response:
                error = await _refusal(response, key)
            wait = _retry_after(response)
            passing = response.status in (429, 503) and wait <= _LONGEST_RETRY_AFTER
            if not passing or retries >= self._max_retries:
                raise error
            # Jitter, so that calls which were turned away together do not come back together.
            await asyncio.sleep(wait + random.uniform(backoff / 2, backoff))
            retries, backoff = retries + 1, min(2 * backoff, _LONGEST_BACKOFF)
        raise Unavailable("the client is not open: use it in an `async with` block")


def _encode(prompt: Prompt, params: SamplingParams, **fields: object) -> bytes:
    """Encode a request. What JSON would alter or cannot carry is refused, as `Engine` would."""
    if are_embeddings(prompt) and hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence | Chat):
        raise InvalidRequest("a prompt is text, token ids, messages or a Chat", "prompt")
    checked_params(params)
    return b'{"prompt":%b,"params":%b%b}' % (
        _to_json(prompt, "prompt"),
        _to_json(params, "structured_outputs"),  # its schema is all that was left unchecked
        b"".join(
            b',"%b":%b' % (name.encode(), _to_json(value, name))
            for name, value in fields.items()
            if value is not None
        ),
    )


def _to_json(value: object, param: str) -> bytes:
    try:
        return json.dumps(value, default=_plain, allow_nan=False, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{param}: the text has a lone surrogate", param) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{param}: {error}", param) from None


def _plain(value: object) -> object:
    match value:
        case msgspec.Struct():  # without defaults, which an older server may have no field for
            fields, defaults = msgspec.structs.asdict(value), _defaults(type(value))
            return {name: item for name, item in fields.items() if item != defaults[name]}
        case Integral():
            return int(value)
        case Mapping():
            return dict(value)
        case Sequence() if not isinstance(value, bytes):
            return list(value)
    raise TypeError(f"JSON cannot carry a value of type {type(value).__name__}")


@functools.cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in msgspec.structs.fields(kind)
    }


class _Problem(msgspec.Struct):
    message: str
    param: str | None = None
    code: str | None = None


class _Failure(msgspec.Struct):
    error: _Problem | None = None
    status: int = 500
    """The status of an error within a stream, whose own HTTP status has already been sent."""


async def _events(content: aiohttp.StreamReader) -> AsyncGenerator[bytes, None]:
    """The data of each server-sent event. aiohttp's own line reader refuses long lines."""
    pending, data = bytearray(), []
    async for chunk in content.iter_any():
        pending += chunk
        if b"\n" not in chunk:
            continue
        *lines, pending = pending.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line.removeprefix(b"data:"))
            elif data and not line.strip():
                yield b"\n".join(data)
                data = []


def _delta(event: bytes) -> Delta:
    failure = msgspec.json.decode(event, type=_Failure)
    if failure.error:
        raise _error(failure.status, failure.error)
    return msgspec.json.decode(event, type=Delta)


async def _refusal(response: aiohttp.ClientResponse, key: str) -> EngineError:
    if response.status == 401:
        return EngineError(f"{key} is missing or wrong: {response.url} answered 401")
    problem = None
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # a proxy's page, perhaps
        problem = msgspec.json.decode(await response.read(), type=_Failure).error
    if problem is None or (response.status == 404 and problem.code is None):
        problem = _Problem(f"{response.url} answered {response.status} {response.reason}")
    return _error(response.status, problem)


def _error(status: int, problem: _Problem) -> EngineError:
    match status:
        case 400 | 404 | 413 if status != 404 or problem.code:  # a bare 404 is an unknown route
            return InvalidRequest(problem.message, problem.param, problem.code)
        case 429:
            return Overloaded(problem.message)
        case 502 | 503 | 504:
            return Unavailable(problem.message)
    return EngineError(problem.message)


def _retry_after(response: aiohttp.ClientResponse) -> float:
    try:
        return max(0.0, float(response.headers.get("Retry-After", 0)))
    except ValueError:
        return 0.0
