"""Context parallelism: the positions of every sequence are dealt to several ranks in turn.

Of N ranks, rank r keeps the KV of positions r, r + N, and so on. So a page has N times the tokens
that one rank has room for, and all ranks have the same work. Each attends to its own positions,
and weighs its result by its share of the whole softmax. The layer's all-reduce then adds them up.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine.distributed.collectives import ProcessGroup
from engine.errors import EngineError
from engine.models.architecture import Architecture
from engine.models.shard import Context
from engine_kernels.metadata import Batch
from engine_kernels.ops import Ops, ceil_div
from engine_kernels.weights import Matrix

_NO_KEYS = -1e30  # finite, so that a row of padding, which no rank has keys for, gives no NaN


class _Share(NamedTuple):
    """One rank's part of a batch, in fields like those of `Batch`."""

    lengths: Tensor
    slots: Tensor
    lookahead: Tensor
    ends: Tensor
    """[tokens]: how many positions of its whole sequence each token attends to."""
    page_starts: Tensor
    """[tokens]: that of each token's sequence."""
    rows: Tensor
    """[tokens + 1]: 0, 1, 2 and so on."""


class SplitContext(Context):
    def __init__(self, ops: Ops, group: ProcessGroup) -> None:
        self.ranks, self._ops, self._group = group.size, ops, group
        self._step: Tensor | None = None
        self._shares: list[tuple[Batch, _Share]] = []

    def check(self, arch: Architecture) -> None:
        if arch.indexer:
            raise EngineError("cp cannot serve sparse attention, which selects among all positions")

    def for_storing(self, batch: Batch) -> Batch:
        return replace(batch, slots=self._share_of(batch).slots)

    def attention(
        self,
        ops: Ops,
        queries: Tensor,
        kv: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        heads = queries.shape[1] // ops.head_size(kv)
        parts = self._in_window(batch, heads, window) if window else {0: self._own(batch, heads)}
        x, *rest = (ops.attention(queries, kv, own, scale, n, softcap) for n, own in parts.items())
        for other in rest:
            ops.add(x, other)
        ops.call_in_order(partial(self._weigh, list(parts.values()), sinks), x)
        return x

    def latent_attention(
        self,
        ops: Ops,
        queries: Tensor,
        rotated: Tensor,
        kv: Tensor,
        batch: Batch,
        weights: tuple[Matrix, Matrix],
        heads: int,
        scale: float,
    ) -> Tensor:
        own, absorbed = self._own(batch, heads), ops.head_linear(queries, weights[0])
        x = ops.head_linear(
            ops.latent_attention(absorbed, rotated, kv, own, heads, scale), weights[1]
        )
        ops.call_in_order(partial(self._weigh, [own], None), x)
        return x

    def _own(self, batch: Batch, heads: int) -> Batch:
        share = self._share_of(batch)
        logs = torch.empty(len(batch.slots), heads, dtype=torch.float32, device=self._ops.device)
        return replace(batch, lengths=share.lengths, lookahead=share.lookahead, log_sum_exp=logs)

    def _in_window(self, batch: Batch, heads: int, window: int) -> dict[int, Batch]:
        """Each token as a decode, so that its window ends at the last key that it sees.

        This rank's part of a window may have two sizes. Each has a batch, in which the tokens of
        the other are padding.
        """
        if batch.lookahead is not None:
            raise EngineError("cp cannot serve a sliding window in which tokens attend both ways")
        share, fewest = self._share_of(batch), window // self.ranks
        sizes = [size for size in range(fewest, ceil_div(window, self.ranks) + 1) if size]
        lengths = {size: torch.empty_like(share.ends) for size in sizes}

        def fill() -> None:
            visible = self._own_among(share.ends)
            in_window = (visible - self._own_among(share.ends - window)).clamp_(min=fewest)
            for size, own in lengths.items():
                torch.mul(visible, in_window == size, out=own)

        self._ops.call_in_order(fill)
        decodes = replace(batch, query_starts=share.rows, page_starts=share.page_starts)
        decodes = replace(decodes, decodes=len(share.ends), longest_query=1, common_pages=None)
        return {
            size: replace(decodes, lengths=own, log_sum_exp=self._own(batch, heads).log_sum_exp)
            for size, own in lengths.items()
        }

    def _weigh(self, batches: list[Batch], sinks: Tensor | None, x: Tensor) -> None:
        """A softmax over the last axis gives a row the same bits in any batch."""
        own = torch.stack([b.log_sum_exp for b in batches if b.log_sum_exp is not None]).amax(0)
        logs = list(self._group.all_gather(own.clamp_(min=_NO_KEYS)))
        if sinks is not None:
            logs.append(sinks.expand_as(own))
        weights = torch.stack(logs, dim=-1).softmax(-1)[..., self._group.rank, None]
        x.unflatten(1, (weights.shape[1], -1)).mul_(weights)

    def _share_of(self, batch: Batch) -> _Share:
        """Worked out once in a step for each page table, which has slots of its own."""
        if batch.lengths is not self._step:
            self._step, self._shares = batch.lengths, []
        for known, share in self._shares:
            if known.slots is batch.slots and known.lookahead is batch.lookahead:
                return share
        tokens = len(batch.slots)
        sizes = len(batch.lengths), tokens, tokens, tokens, tokens, tokens + 1
        share = _Share(*map(batch.slots.new_empty, sizes))
        self._ops.call_in_order(partial(self._fill, share, batch))
        self._shares.append((batch, share))
        return share

    def _fill(self, share: _Share, batch: Batch) -> None:
        is_own = (batch.slots >= 0) & (batch.slots % self.ranks == self._group.rank)
        share.slots.copy_(torch.where(is_own, batch.slots // self.ranks, -1))
        share.lengths.copy_(self._own_among(batch.lengths))
        rows = torch.arange(len(share.rows), out=share.rows)[:-1]
        sequences = torch.searchsorted(batch.query_starts, rows, right=True) - 1
        following = batch.query_starts[sequences + 1] - 1 - rows
        share.ends.copy_(batch.lengths[sequences] - following)
        if batch.lookahead is not None:
            share.ends.add_(batch.lookahead)
        share.page_starts.copy_(batch.page_starts[sequences])
        # Kernels hide one key from a token for each that follows it, but fewer are stored here.
        hidden = share.lengths[sequences] - self._own_among(share.ends)
        share.lookahead.copy_((following - hidden) * (share.lengths[sequences] > 0))

    def _own_among(self, counts: Tensor) -> Tensor:
        """How many of so many leading positions this rank has."""
        return (counts.clamp(min=0) + (self.ranks - 1 - self._group.rank)) // self.ranks
