"""Everything that happens to a request before the core sees it, kept off the event loop.

Images are fetched, `InputProcessor` tokenizes and validates in a thread, and a grammar is compiled.
"""

import asyncio
import dataclasses
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine.config import EngineConfig
from engine.errors import InvalidRequest
from engine.frontend.adapter_registry import AdapterLease, Adapters
from engine.frontend.chat.template import ChatTemplate
from engine.frontend.chat.template_source import template_sources
from engine.frontend.generation_config import GenerationDefaults, read_defaults
from engine.frontend.images.processor import MultimodalProcessor
from engine.frontend.input_processor import InputProcessor, is_quick
from engine.frontend.pooling_processor import Pairs, PoolingProcessor
from engine.frontend.processed_request import ProcessedRequest
from engine.frontend.prompts import Prompt, as_finished, messages_of
from engine.frontend.reranker import Reranker, is_pair_template, read_reranker
from engine.frontend.tokenizer import NoTokenizer, Tokenizer, has_tokenizer
from engine.models.files import locate
from engine.protocol.grammar import CompiledGrammar, StructuredOutputs, refusal
from engine.protocol.messages import Ready
from engine.protocol.model_info import Task
from engine.protocol.params import SamplingParams, without_reply
from engine.structured_output.compiler import GrammarCompiler

_QUICK_CHARACTERS = 2048  # tokenizing so few holds up the loop little more than a thread would


class TextAssets(NamedTuple):
    """What the frontend loads from a model's folder."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    defaults: GenerationDefaults
    multimodal: MultimodalProcessor
    reranker: Reranker = Reranker()


def load_text_assets(config: EngineConfig, folder: Path) -> TextAssets:
    defaults = read_defaults(folder, config.hf_overrides)
    source = (
        locate(config.tokenizer, False, download_dir=config.download_dir)
        if config.tokenizer
        else folder
    )
    needs_text = any(
        (config.tokenizer, config.chat_template, config.tool_call_parser, config.reasoning_parser)
    )
    if config.load_format == "dummy" and not needs_text and not has_tokenizer(source):
        absent = NoTokenizer()
        return TextAssets(absent, None, defaults, MultimodalProcessor(config, folder, absent))
    tokenizer = Tokenizer(source, config.trust_remote_code)
    multimodal = MultimodalProcessor(config, folder, tokenizer)
    is_for_pairs = is_pair_template(
        template_sources(tokenizer.hf_tokenizer, config.chat_template)[0]
    )
    template = ChatTemplate(
        tokenizer.hf_tokenizer,
        None if is_for_pairs else config.chat_template,
        config.tool_call_parser,
        multimodal.reader,
        config.reasoning_parser,
    )
    return TextAssets(
        tokenizer, template, defaults, multimodal, read_reranker(config, folder, tokenizer)
    )


class Preprocessor:
    def __init__(
        self, assets: TextAssets, core: Ready, config: EngineConfig, adapters: Adapters
    ) -> None:
        tokenizer, template, defaults, self.multimodal, self.reranker = assets
        if template:
            template.token_cache.fit(core.device_cache_tokens)
        self.inputs = InputProcessor(tokenizer, template, defaults, core, config.page_size)
        self._seeds = None if config.seed is None else random.Random(config.seed)
        self._model = core.model
        self._pooling = PoolingProcessor(self.inputs, tokenizer, self.reranker, core)
        self._adapters = adapters
        self._has_text = tokenizer.folder is not None
        self._vocabulary = tokenizer.vocabulary(core.vocab_size, self.inputs.end_tokens)
        self._grammars = GrammarCompiler(self._vocabulary)

    async def process(
        self, prompt: Prompt, params: SamplingParams, pooled: bool = False
    ) -> ProcessedRequest:
        """Raises InvalidRequest."""
        if self._seeds and params.seed is None:
            params = msgspec.structs.replace(params, seed=self._seeds.getrandbits(63))
        lease = self._lease(params)
        if is_quick(prompt, params):
            return self.inputs.process(prompt, params, lease, pooled)
        prompt = await self.multimodal.fetch(prompt)
        request = await asyncio.to_thread(self.inputs.process, prompt, params, lease, pooled)
        spec = request.chat.structured if request.chat else request.params.structured_outputs
        if spec and (logits_params := request.core_request.logits_params):
            logits_params.grammars = await self._compile(spec, request)
            logits_params.vocabulary = self._vocabulary
        return dataclasses.replace(request, messages=messages_of(prompt))

    async def process_all(
        self, prompts: Sequence[Prompt], params: SamplingParams, pooled: bool = False
    ) -> list[ProcessedRequest]:
        if len(prompts) == 1:  # a task would cost it two turns of the loop
            return [await self.process(prompts[0], params, pooled)]
        return await asyncio.gather(*(self.process(prompt, params, pooled) for prompt in prompts))

    async def process_pooling(
        self, task: Task, prompts: Sequence[Prompt], params: SamplingParams | None
    ) -> list[ProcessedRequest]:
        """For embeddings or scores, which take one pass over each prompt."""
        if (task == "score") != (self._model.task == "score"):
            lack = "has no scoring head" if task == "score" else "can only score"
            raise InvalidRequest(f"this model {lack}", "model")
        prefix = self._prefix(params.prompt_name if params else None, prompts)
        params = msgspec.structs.replace(without_reply(params), prompt_name=None)
        prompts = [self._with_prefix(prefix, as_finished(prompt)) for prompt in prompts]
        if not self._model.bidirectional:
            return await self.process_all(prompts, params, pooled=True)
        self._lease(params)  # which refuses any adapter, since an encoder has none
        if (
            len(prompts) == 1
            and isinstance(prompts[0], str)
            and len(prompts[0]) <= _QUICK_CHARACTERS
        ):
            return self._pooling.texts(prompts, params, prefix)
        return await asyncio.to_thread(self._pooling.texts, prompts, params, prefix)

    @property
    def reranks(self) -> bool:
        """Whether it gives a query and a document one score."""
        by_logits = self._model.task == "generate" and bool(self.reranker.score_tokens)
        return by_logits or len(self._model.labels) == 1

    async def process_pairs(
        self, pairs: Pairs, params: SamplingParams | None, ranking: bool
    ) -> list[ProcessedRequest]:
        """Without `ranking`, a head may have several labels."""
        if self.reranker.refusal:
            raise InvalidRequest(f"this model cannot score pairs: {self.reranker.refusal}", "model")
        if not self.reranks and (ranking or self._model.task != "score"):
            count = len(self._model.labels)
            lack = (
                f"its head has {count} labels, and not one" if count else "it has no scoring head"
            )
            raise InvalidRequest(f"this model is not a reranker: {lack}", "model")
        params = without_reply(params)
        return await asyncio.to_thread(self._pooling.pairs, pairs, params, self._lease(params))

    async def close(self) -> None:
        await self._grammars.close()

    def _lease(self, params: SamplingParams) -> AdapterLease | None:
        return None if params.adapter is None else self._adapters.lease(params.adapter)

    def _prefix(self, name: str | None, prompts: Sequence[Prompt]) -> str:
        """The checkpoint's prompt of that name, or its default one."""
        embedding, param = self._model.embedding, "prompt_name"
        if name is None:
            return embedding.prefix
        if not isinstance(name, str) or name not in embedding.prompts:
            known = ", ".join(map(repr, embedding.prompts)) or "no prompts"
            raise InvalidRequest(f"{param}: this model has {known}", param)
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise InvalidRequest(f"{param} needs inputs that are text", param)
        if embedding.prompts[name] and not (embedding.include_prompt or self._model.bidirectional):
            raise InvalidRequest(f"{param} is not supported beside include_prompt: false", param)
        return embedding.prompts[name]

    def _with_prefix(self, prefix: str, prompt: Prompt) -> Prompt:
        if not (isinstance(prompt, str) and prompt):
            return prompt
        return (prefix + prompt).lower() if self._model.embedding.lower_case else prefix + prompt

    async def _compile(
        self, spec: StructuredOutputs, request: ProcessedRequest
    ) -> list[CompiledGrammar]:
        try:
            if not (self._has_text and self._vocabulary.end_tokens):
                raise refusal("a grammar needs a model with a tokenizer and an end token")
            return await self._grammars.compile(spec, request.chat.markers if request.chat else ())
        except InvalidRequest as error:
            if request.params.structured_outputs or error.param == "tools":
                raise
            raise InvalidRequest(f"tools: {error}", "tools") from None  # they alone made it
