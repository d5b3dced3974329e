"""Sequence parallelism and async TP: between a layer's products, each rank has only some tokens.

The all-reduce becomes a reduce-scatter, a norm of the rank's own rows, and an all-gather. Both
collectives go in steps of one rank's rows, so one part is multiplied while another travels. Sums
are taken in the order of the ranks, as `ProcessGroup.all_reduce` takes them on the CPU.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.distributed.collectives import ProcessGroup
from engine.distributed.partition import evenly
from engine.distributed.transfers import TransferStream, Wait
from engine.models.shard import Product, TokenRows
from engine_kernels.metadata import TokenGroups
from engine_kernels.ops import Ops


class SplitRows(TokenRows):
    """The residual keeps its shape, and other ranks' rows of it hold anything."""

    def __init__(self, ops: Ops, group: ProcessGroup) -> None:
        self._ops, self._group, self._transfers = ops, group, TransferStream(ops)
        rank, ranks = group.rank, group.size
        self._ring = [((rank + hop) % ranks, (rank - hop) % ranks) for hop in range(1, ranks)]
        """At each step, the rank to send to and the rank to receive from."""
        self._arriving: Tensor | None = None
        self._waits: dict[int, Wait] = {}

    def rms_norm(
        self, ops: Ops, residual: Tensor, weight: Tensor, eps: float, add: Tensor | None
    ) -> Tensor:
        span = self._span(residual, self._group.rank)
        own = ops.rms_norm(residual[span], weight, eps, None if add is None else add[span])
        x = self._arriving = ops.empty(*residual.shape)
        for to, source in self._ring:
            self._waits[source] = self._exchange(own, to, x[self._span(x, source)], source)
        ops.call_in_order(Tensor.copy_, x[span], own)
        return x

    def as_they_arrive(self, product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if x is not self._arriving:
            return product(x)
        own = product(x[span := self._span(x, self._group.rank)])
        y = self._ops.empty(len(x), own.shape[1])
        self._ops.call_in_order(Tensor.copy_, y[span], own)
        for _, source in self._ring:
            self._waits.pop(source)()
            span = self._span(x, source)
            self._ops.call_in_order(Tensor.copy_, y[span], product(x[span]))
        self._arriving = None
        return y

    def arrived(self, x: Tensor) -> Tensor:
        for _, source in self._ring:
            self._waits.pop(source)()
        self._arriving = None
        return x

    def reduce(self, product: Product, x: Tensor, loras: TokenGroups | None) -> Tensor:
        if loras:  # which has sorted the rows of the whole step
            return self.sum(product(x, loras))
        ops, rank, parts, waits = self._ops, self._group.rank, {}, []
        own = self._span(x, rank)
        for to, source in self._ring:
            theirs = product(x[self._span(x, to)], None)
            parts[source] = ops.empty(own.stop - own.start, theirs.shape[1])
            waits.append(self._exchange(theirs, to, parts[source], source))
        parts[rank] = product(x[own], None)
        for wait in waits:
            wait()
        y = ops.empty(len(x), parts[rank].shape[1])
        ops.call_in_order(_add_up, y[own], *(parts[each] for each in sorted(parts)))
        return y

    def sum(self, x: Tensor) -> Tensor:
        return self.reduce(lambda rows, _: rows, x, None)

    def take(self, ops: Ops, x: Tensor, rows: Tensor) -> Tensor:
        own, taken = self._span(x, self._group.rank), ops.take(x, rows)

        def join(y: Tensor) -> None:
            others = (rows < own.start) | (rows >= own.stop)
            self._group.all_reduce(y.masked_fill_(others[:, None], 0))

        ops.call_in_order(join, taken)
        return taken

    def _span(self, x: Tensor, rank: int) -> slice:
        return evenly(len(x), rank, self._group.size).span

    def _exchange(self, sent: Tensor, to: int, received: Tensor, source: int) -> Wait:
        ranks = range(self._group.size)
        sizes = [len(sent) * (each == to) for each in ranks]
        expected = [len(received) * (each == source) for each in ranks]
        return self._transfers.start(
            lambda x, y: self._group.all_to_all(x, sizes, y, expected), sent, received
        )


def _add_up(total: Tensor, first: Tensor, second: Tensor, *rest: Tensor) -> None:
    torch.add(first, second, out=total)
    for part in rest:
        total += part
