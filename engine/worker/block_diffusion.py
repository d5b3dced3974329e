"""Running a model that decodes by block diffusion, such as SDAR.

Tokens attend both ways within their block. The runner draws a token for every masked position, and
the scheduler chooses which of them to keep.
"""

import msgspec
import numpy as np
import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.models.config import ModelConfig
from engine.models.decoder import Decoder
from engine.models.families.diffusion import FAMILIES
from engine.protocol.chunk import Chunk
from engine.protocol.core_request import LogitsParams
from engine.protocol.diffusion import BlockDiffusion
from engine.worker.batch_layout import BatchLayout
from engine.worker.model_loader import ModelBundle
from engine.worker.model_runner import ModelRunner
from engine.worker.request_states import seed_words
from engine.worker.sample.logprobs import PromptLogprobs, logits_parts
from engine_kernels.metadata import Sampling
from engine_kernels.requests import random_bits

_SDAR_BLOCK_LENGTH, _SDAR_MASK_TOKEN = 4, 151669
_FLAGS = "block_length", "denoising_steps", "confidence_threshold", "unmasking_strategy"


def read_diffusion(
    settings: EngineConfig, config: ModelConfig, max_tokens: int
) -> BlockDiffusion | None:
    """None for a model that decodes a token at a time. `max_tokens` is the most in a step."""
    fields = config.fields
    if fields.get("model_type") not in FAMILIES:
        if given := [name for name in _FLAGS if getattr(settings, f"dllm_{name}") is not None]:
            raise EngineError(f"dllm_{given[0]} is for a block diffusion model, such as SDAR")
        return None
    length = settings.dllm_block_length or fields.get("block_size") or _SDAR_BLOCK_LENGTH
    steps, mask = settings.dllm_denoising_steps or length, fields.get("mask_token_id")
    mask, threshold = _SDAR_MASK_TOKEN if mask is None else mask, settings.dllm_confidence_threshold
    if not (isinstance(length, int) and length > 0):
        raise config.refusal("block_size must be a positive integer")
    if not (isinstance(mask, int) and 0 <= mask < fields.get("vocab_size", 0)):
        raise config.refusal(f"mask_token_id must be a token of the vocabulary, and is {mask!r}")
    for unmet, needed in (
        (settings.page_size % length, f"a page_size that is a multiple of its block of {length}"),
        (steps > length, f"dllm_denoising_steps of at most its block of {length}"),
        (min(max_tokens, settings.max_model_len or length) < length, f"room for {length} tokens"),
        (settings.speculate not in ("auto", "off"), "speculate off"),
        (settings.model_impl == "transformers", "the native model, and model_impl is transformers"),
    ):
        if unmet:
            raise EngineError(f"block diffusion needs {needed}")
    strategy = settings.dllm_unmasking_strategy or "low_confidence_dynamic"
    return BlockDiffusion(length, steps, 0.85 if threshold is None else threshold, strategy, mask)


def for_diffusion(
    settings: EngineConfig, bundle: ModelBundle, diffusion: BlockDiffusion
) -> tuple[EngineConfig, ModelBundle]:
    """It has no drafts or graphs, its context is whole blocks, and their length enters its keys."""
    if not isinstance(bundle.model, Decoder):
        raise EngineError(f"block diffusion needs the native model, and this is {bundle.summary}")
    length = diffusion.block_length
    bundle.model.identity |= {"block_length": str(length)}
    bundle = bundle._replace(
        length=bundle.length // length * length,
        summary=f"{bundle.summary}, by diffusion in blocks of {length}",
        diffusion=diffusion,
    )
    return msgspec.structs.replace(settings, speculate="off", enforce_eager=True), bundle


class BlockRunner(ModelRunner):
    """A pass asks for its tokens' final states, and reports its draws, as prompt logprobs do."""

    def _bidirectional_reach(self, layout: BatchLayout) -> Tensor:
        assert self.bundle.diffusion
        length, ahead = self.bundle.diffusion.block_length, np.zeros(layout.shape.tokens, np.int32)
        for row, chunk in layout.chunk_rows:
            offsets, first = np.arange(len(chunk.tokens)), layout.first_token(row)
            to_block_end = length - 1 - offsets % length
            ahead[first : first + len(offsets)] = np.minimum(to_block_end, offsets[::-1])
        return self.device.upload(ahead)

    def _score(self, chunks: list[Chunk], states: Tensor) -> list[PromptLogprobs]:
        rows, first = list[tuple[int, Chunk, int]](), 0
        for chunk in chunks:
            rows += [(first + at - chunk.start, chunk, at) for at in chunk.masked]
            first += len(chunk.target_ids)
        return [self._draw(rows[part], states) for part in logits_parts(len(rows), self.model)]

    def _draw(self, rows: list[tuple[int, Chunk, int]], states: Tensor) -> PromptLogprobs:
        """Each of `rows` is a row of `states`, with its chunk and its position."""
        assert self.bundle.diffusion
        ints, floats = [], []
        for row, chunk, position in rows:
            request = chunk.core_request
            params = request.logits_params or LogitsParams()
            # A draw that a pass did not keep must not come again in the next.
            counter = position * self.bundle.diffusion.block_length + chunk.denoising_step
            low, high = seed_words(request.seed).tolist()
            uniform = random_bits(low, high, counter) / 2**24
            ints.append((row, 1, request.top_k, 1 + (params.top_logprobs or 0)))
            floats.append((request.temperature, params.min_p, request.top_p, uniform))
        columns = np.array(ints, np.int32).T.copy()
        indices, enabled, top_k, _ = self.device.upload(columns.ravel()).view(4, -1)
        values = self.device.upload(np.array(floats, np.float32).T.ravel())
        temperature, min_p, top_p, uniforms = values.view(4, -1)
        logits = self.model.logits(states.index_select(0, indices))
        tokens, logprobs = torch.empty_like(indices), torch.empty_like(uniforms)
        sampling = Sampling(enabled, temperature, min_p, top_k, top_p, uniforms)
        self.device.ops.sample(logits, sampling, tokens, logprobs)
        return PromptLogprobs(logits, tokens, columns[3], self.device)
