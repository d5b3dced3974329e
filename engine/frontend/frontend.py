"""The engine as a protocol's routes see it: submit requests, and read replies."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, cast

from msgspec.structs import replace

from engine.config import EngineConfig
from engine.errors import EngineError, InvalidRequest, Unavailable
from engine.frontend.adapter_registry import Adapters
from engine.frontend.audio.transcriber import Transcriber
from engine.frontend.limits import check_prompt_logprobs
from engine.frontend.output_processor import OutputProcessor
from engine.frontend.pooling_processor import Pairs, check_ranking
from engine.frontend.preprocessor import Preprocessor, TextAssets
from engine.frontend.processed_request import ProcessedRequest
from engine.frontend.prompts import Prompt
from engine.frontend.reply import LocalReply
from engine.frontend.tokenizer_actor import PendingQuery, RequestState
from engine.frontend.tracing import Tracer
from engine.ipc.mailbox import Address, Mailbox
from engine.protocol import messages as m
from engine.protocol.model_info import Task
from engine.protocol.params import SamplingParams
from engine.protocol.results import Delta, Pooled, Ranked, best_first, join_choices, unit_length


class Frontend(ABC):
    """A request goes through `preprocessor`, and then to `stream` or `generate`.

    An engine has one `PrimaryFrontend`, and a `WorkerFrontend` in each further HTTP process.
    """

    def __init__(
        self,
        config: EngineConfig,
        assets: TextAssets,
        core: m.Ready,
        actor_inbox: Address[Any],
        adapters: Adapters,
        tracer: Tracer | None,
    ) -> None:
        self.config = config
        self.core = core
        self.tokenizer = assets.tokenizer
        self.model_names: list[str] = []
        """What requests may call the base model."""
        self.actor_inbox = actor_inbox
        self.request_ids = itertools.count()
        self.adapters = adapters
        self.preprocessor = Preprocessor(assets, core, config, adapters)
        self.transcriber = Transcriber(core, self.tokenizer, self.generate, config.seed)
        self._closed = False
        self._tracer = tracer

    @property
    @abstractmethod
    def healthy(self) -> bool: ...

    @property
    @abstractmethod
    def max_requests(self) -> int: ...

    async def stream(self, *requests: ProcessedRequest) -> AsyncGenerator[Delta, None]:
        """Yield the choices of all requests, indexed as one list. Closing this aborts them.

        A reader that falls behind gets what it missed as one delta for each choice.
        """
        choices = [(request, choice) for request in requests for choice in range(request.params.n)]
        if len(choices) > (room := self.max_requests):
            raise InvalidRequest(f"this server has room for {room} choices at once", "n")
        check_prompt_logprobs(requests)
        answers: Mailbox[Delta | EngineError] = Mailbox()
        calls = [self._call(*pair, index, answers) for index, pair in enumerate(choices)]
        with self._calling(calls):
            unfinished = len(calls)
            while unfinished:
                batch = await answers.receive()
                for delta in join_choices([item for item in batch if isinstance(item, Delta)]):
                    unfinished -= delta.finish_reason is not None
                    yield delta
                # No variable may hold the error: in a cycle with its traceback, it would keep the
                # whole request in memory until the next garbage collection.
                batch[:] = [item for item in batch if isinstance(item, EngineError)][:1]
                if batch:
                    raise cast(EngineError, batch.pop())

    async def generate(self, *requests: ProcessedRequest) -> list[Delta]:
        """Wait for every choice to finish, and return each as one delta."""
        deltas = self.stream(*(request.unstreamed() for request in requests))
        return join_choices([delta async for delta in deltas])

    async def pool(
        self, task: Task, prompts: Sequence[Prompt], params: SamplingParams | None
    ) -> list[Pooled]:
        """Each prompt's embedding or scores."""
        requests = await self.preprocessor.process_pooling(task, prompts, params)
        results = cast(list[Pooled], await self.generate(*requests))
        if task == "embed" and self.core.model.embedding.unit_length:
            return [replace(result, pooled=unit_length(result.pooled)) for result in results]
        return results

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        params: SamplingParams | None,
        top_n: int | None,
        instruction: str | None,
    ) -> list[Ranked]:
        """A pair that is too long is cut, unless `params` gives another length."""
        check_ranking(query, documents, top_n)
        params = params or SamplingParams()
        if params.truncate_prompt_tokens is None:
            params = replace(params, truncate_prompt_tokens=-1)
        pairs = Pairs([query] * len(documents), documents, instruction)
        requests = await self.preprocessor.process_pairs(pairs, params, ranking=True)
        results = cast(list[Pooled], await self.generate(*requests))
        return best_first((self.preprocessor.reranker.relevance(r.pooled) for r in results), top_n)

    def clear_token_cache(self) -> None:
        if template := self.preprocessor.inputs.template:
            template.token_cache.clear()

    async def close(self) -> None:
        self._closed = True
        await self.preprocessor.close()

    def _call(
        self, request: ProcessedRequest, choice: int, index: int, caller: Address[Any]
    ) -> RequestState:
        submit = request.submit(next(self.request_ids), choice)
        processor = OutputProcessor(self.tokenizer, request, index, request.messages)
        trace = self._tracer.start(len(request.prompt)) if self._tracer else None
        return RequestState(submit, LocalReply(submit, processor, caller, self.actor_inbox, trace))

    @contextlib.contextmanager
    def _calling(self, calls: Sequence[RequestState | PendingQuery]) -> Iterator[None]:
        if self._closed:
            raise Unavailable("the engine has stopped")
        for call in calls:
            self.actor_inbox.send(call)
        try:
            yield
        finally:
            for call in calls:
                self.actor_inbox.send(m.Abort(call.message.request_id))
