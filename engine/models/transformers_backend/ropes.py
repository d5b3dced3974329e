"""Pinning dynamic rope and longrope, which would otherwise follow the batch's longest sequence."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.models.transformers_backend.meta_model import UnsupportedModel
from engine.models.transformers_backend.paged_attention import CONTEXT


def varies_with_length(config: Any) -> bool:
    return bool(re.search("dynamic|longrope", str(getattr(config, "rope_parameters", ""))))


def pin_ropes(root: Any, length: int) -> int:
    """Rotate each token as in a sequence of `length`, unless it uses `Model.short_rope`.

    Returns the most tokens of a short sequence, or 0 if longrope has no switch within `length`.
    """
    ropes = [module for module in root.modules() if "Rotary" in type(module).__name__]
    if not ropes:
        raise UnsupportedModel("its rope varies with length, and has no module of its own")
    original = _original_context(root.config)
    original = original if original < length else 0
    for rope in ropes:
        rope.forward = partial(_by_sequence, rope.forward, length, original)
    return original


def _original_context(config: Any) -> int:
    parameters = config.rope_parameters
    by_layer_type = [part for part in parameters.values() if isinstance(part, dict)]
    contexts = {
        part.get("original_max_position_embeddings") or config.original_max_position_embeddings
        for part in by_layer_type or [parameters]
        if part.get("rope_type", part.get("type")) == "longrope"
    }
    if len(contexts) > 1:
        raise UnsupportedModel("its layers' longropes differ in original_max_position_embeddings")
    return max(contexts, default=0)


def _by_sequence(
    forward: Callable[..., Any],
    length: int,
    original: int,
    x: Tensor,
    position_ids: Tensor,
    *more: Any,
    **named: Any,
) -> tuple[Tensor, ...]:
    def as_if(length: int) -> tuple[Tensor, ...]:
        positions = F.pad(position_ids.clamp(max=length - 1), (0, 1), value=length - 1)
        return tuple(table[..., :-1, :] for table in forward(x, positions, *more, **named))

    if not (original and (context := CONTEXT.get())):
        return as_if(length)
    is_short = context.batch.positions[:, None] >= length
    pairs = zip(as_if(original), as_if(length), strict=True)
    return tuple(torch.where(is_short, short, long) for short, long in pairs)
