"""Top logprobs, for sampled tokens and for prompt tokens."""

from math import inf, isfinite

import numpy as np
import torch
from torch import Tensor

from engine.models.model import Model
from engine.protocol.chunk import Chunk
from engine.protocol.results import Logprob
from engine.worker.devices.device import Device
from engine_kernels.requests import MAX_LOGPROBS

_MAX_PROMPT_LOGITS = 1 << 23  # computed at once, which bounds the memory of prompt logprobs


def with_top_logprobs(
    sampled: list[Logprob], counts: np.ndarray, ids: np.ndarray, scores: np.ndarray
) -> list[Logprob]:
    """Rows with no count stay as they are. So do broken ones, which the sampler marks with NaN."""
    detailed = _entries(counts, ids, scores)
    return [
        entry if entry and isfinite(plain.logprob) else plain
        for plain, entry in zip(sampled, detailed, strict=True)
    ]


class PromptLogprobs:
    """The logprobs of some prompt tokens, being copied to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: np.ndarray, device: Device) -> None:
        ids = logits.new_zeros((len(tokens), MAX_LOGPROBS), dtype=torch.int32)
        scores = torch.zeros_like(ids, dtype=torch.float32)
        device.ops.top_logprobs(logits, device.upload(counts), tokens, ids, scores, normalize=True)
        self._counts = counts
        self._parts = [part.to("cpu", non_blocking=True) for part in (ids, scores)]

    def read(self) -> list[Logprob]:
        """Call this once the step has ended."""
        ids, scores = (part.numpy() for part in self._parts)
        return list(filter(None, _entries(self._counts, ids, scores)))


def score_prompts(
    chunks: list[Chunk], states: Tensor, model: Model, device: Device
) -> list[PromptLogprobs]:
    """`states` has a row for each of the chunks' `target_ids`."""
    rows = [(token, c.core_request.prompt_logprobs) for c in chunks for token in c.target_ids]
    scored = [row for row, (_, count) in enumerate(rows) if count is not None]
    if scored and len(scored) < len(rows):  # the others are only pooled
        states = states.index_select(0, device.upload(np.array(scored, np.int32)))
    targets = np.array([rows[row][0] for row in scored], np.int32)
    counts = np.array([1 + (rows[row][1] or 0) for row in scored], np.int32)
    return [
        PromptLogprobs(
            model.logits(states[part]), device.upload(targets[part]), counts[part], device
        )
        for part in logits_parts(len(targets), model)
    ]


def logits_parts(num_rows: int, model: Model) -> list[slice]:
    """The rows whose logits may be computed at once."""
    size = max(1, _MAX_PROMPT_LOGITS // model.vocab_size)
    return [slice(start, start + size) for start in range(0, num_rows, size)]


def _entries(counts: np.ndarray, ids: np.ndarray, scores: np.ndarray) -> list[Logprob | None]:
    """Read what `Ops.top_logprobs` wrote. Masked tokens are left out of the highest."""
    most = max(1, counts.max(initial=0))
    ends = np.minimum(counts, 1 + (scores[:, 1:most] > -inf).cumprod(1).sum(1))
    rows = zip(ends.tolist(), ids[:, :most].tolist(), scores[:, :most].tolist(), strict=True)
    return [
        Logprob(tokens[0], values[0], [*zip(tokens[1:end], values[1:], strict=False)])
        if end
        else None
        for end, tokens, values in rows
    ]
