"""Paged attention, registered with transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from engine.models.layout import Region
from engine.models.shard import Part
from engine.models.transformers_backend.opaque import OpaqueCall
from engine_kernels.metadata import Batch, TokenGroups
from engine_kernels.ops import Ops

PAGED = "kvtier"


class HeadSplit(NamedTuple):
    """A rank's heads. Those of other ranks come out as zeros, unless `all_reduce` fills them in."""

    queries: Part
    keys: Part
    all_reduce: Callable[[Tensor], None] | None


class AttentionCall(NamedTuple):
    """One call of attention in a forward pass. Each has its own region in a page."""

    kv_heads: int
    head_size: int
    """The larger of the key and value sizes, padded to a multiple of 16."""
    window: int
    query_heads: int
    module: torch.nn.Module
    split: HeadSplit | None = None

    def region(self, name: str, ops: Ops, page_size: int) -> Region:
        block = self.kv_heads, 2, page_size, ops.kv_width(self.head_size)
        return Region(name, ops.kv_dtype, block, self.window)


@dataclass
class ForwardContext:
    """The step's state, in a context variable because a model's code would not pass it down."""

    ops: Ops
    calls: Iterator[tuple[AttentionCall, Tensor, Batch]]
    no_rope: Tensor
    batch: Batch
    adapters: TokenGroups | None = None
    inputs_embeds: tuple[Tensor, Tensor] | None = None


CONTEXT: ContextVar[ForwardContext | None] = ContextVar("step", default=None)


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Each is [1, heads, tokens, size], and has been rotated already."""
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    shape = [1, queries.shape[2], queries.shape[1], values.shape[-1]]
    return _PAGED_CALL([queries, keys, values], [scale, softcap or 0.0], shape, queries.dtype), None


def _on_pages(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float
) -> Tensor:
    context = CONTEXT.get()
    assert context
    ops, (call, kv, batch) = context.ops, next(context.calls)
    if split := call.split:
        queries = queries[:, split.queries.span]
        keys, values = keys[:, split.keys.span], values[:, split.keys.span]
    parts = [x[0].transpose(0, 1) for x in (queries, keys, values)]
    parts = [
        x if x.shape[2] == call.head_size else F.pad(x, (0, call.head_size - x.shape[2]))
        for x in parts
    ]
    qkv = torch.cat(parts, dim=1).flatten(1).to(ops.activation_dtype).contiguous()
    stored = ops.rope_and_store(qkv, context.no_rope, kv, batch)
    out = ops.attention(stored, kv, batch, scale, call.window, softcap)
    out = out.unflatten(1, (-1, call.head_size))[None, :, :, : values.shape[-1]]
    if split:
        out = F.pad(out, (0, 0, split.queries.start, split.queries.total - split.queries.stop))
        if split.all_reduce:
            split.all_reduce(out)
    return out.to(queries.dtype).contiguous()


_PAGED_CALL = OpaqueCall(_on_pages)
AttentionInterface.register(PAGED, _attend)
