"""Finding each layer's KV heads, head size and window, by tracing one forward pass."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from engine.models.transformers_backend.meta_model import UnsupportedModel
from engine.models.transformers_backend.paged_attention import AttentionCall

TRACING = "kvtier_trace"

_MAX_HEAD_SIZE = 256
_HARMLESS = {"position_ids", "cache_position", "input_ids", "inputs_embeds"}


@dataclass
class _Trace:
    tokens: int
    length: int
    calls: list[AttentionCall] = field(default_factory=list)
    masks: list[tuple[Tensor, Tensor, dict[str, Any]]] = field(default_factory=list)
    """Each mask as it was returned, a copy of it, and the arguments that made it."""


_TRACE: ContextVar[_Trace] = ContextVar("trace")


def trace_attention(run: Callable[[], object], tokens: int, length: int) -> list[AttentionCall]:
    """`run` sends `tokens` tokens through the model. `length` is the longest sequence to serve."""
    trace = _Trace(tokens, length)
    before = _TRACE.set(trace)
    try:
        run()
    finally:
        _TRACE.reset(before)
    return trace.calls


def _trace_mask(**arguments: Any) -> Tensor | None:
    if (mask := eager_mask(**arguments)) is not None:
        _TRACE.get().masks.append((mask, mask.clone(), arguments))
    return mask


def _trace_call(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    trace = _TRACE.get()
    if options.get("s_aux") is not None:
        raise UnsupportedModel("its attention has sinks")
    for name in sorted(options.keys() - _HARMLESS):
        if isinstance(options[name], Tensor):
            raise UnsupportedModel(f"its attention takes a {name}, which would be dropped")
    if {(len(x), x.shape[2]) for x in (queries, keys, values)} != {(1, trace.tokens)}:
        raise UnsupportedModel("its attention does not have one key for each token")
    if keys.shape[1] != values.shape[1]:
        raise UnsupportedModel("its keys and values differ in their number of heads")
    if (size := max(keys.shape[-1], values.shape[-1])) > _MAX_HEAD_SIZE:
        raise UnsupportedModel(
            f"its head size is {size}, and the kernels take {_MAX_HEAD_SIZE} at most"
        )
    if attention_mask is not None:
        window = _window_of(attention_mask, trace)
    elif options.get("is_causal", getattr(module, "is_causal", False)):
        window = options.get("sliding_window") or 0
    else:
        raise UnsupportedModel("its attention is bidirectional")
    size += -size % 16
    trace.calls.append(AttentionCall(keys.shape[1], size, window, queries.shape[1], module))
    return values.new_zeros(1, trace.tokens, queries.shape[1], values.shape[-1]), None


def _window_of(mask: Tensor, trace: _Trace) -> int:
    """The mask's sliding window, or 0. Its function is checked at positions across the context."""
    matches = (r for given, copy, r in trace.masks if given is mask and torch.equal(mask, copy))
    if not (arguments := next(matches, None)):
        raise UnsupportedModel(
            "it adds a bias or a mask of its own to attention, which would be dropped"
        )
    window, last = arguments.get("local_size") or 0, trace.length - 1
    key = torch.arange(trace.length, device=mask.device)
    for position in {0, min(window, last), last // 2, last}:
        seen = arguments["mask_function"](key[0], key[0], key[position], key)
        if (seen & (key > position)).any():
            raise UnsupportedModel("its attention is bidirectional")
        if (seen != ((key <= position) & (key > position - (window or trace.length)))).any():
            raise UnsupportedModel(
                f"its mask is neither causal nor a sliding window at position {position}"
            )
    return window


AttentionInterface.register(TRACING, _trace_call)
AttentionMaskInterface.register(TRACING, _trace_mask)
