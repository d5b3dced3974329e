"""Microbatch overlap: one half of a batch computes while the other's tokens travel to experts.

Each half runs the model's ordinary forward pass in a greenlet, and gives way to the other whenever
it starts a transfer. The first half is always ahead, so a prompt may be cut anywhere: the second
half finds the KV and the recurrent state that the first has left in each layer.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor

from engine.distributed.transfers import TransferStream
from engine.models.model import ModelInputs
from engine_kernels.metadata import Batch
from engine_kernels.ops import Ops


class Microbatches:
    """Its steps read sizes back from the device, so they cannot be captured."""

    def __init__(self, ops: Ops) -> None:
        self._ops, self._transfers = ops, TransferStream(ops)
        self._scheduler: greenlet | None = None

    def travel(self, transfer: Callable[[], object]) -> None:
        """Make a transfer. If there is another half, that computes meanwhile."""
        self._transfers.finish_launching()
        if self._scheduler is None:
            transfer()
            return
        wait = self._transfers.start_now(transfer)
        self._scheduler.switch()
        self._transfers.finish_launching()
        wait()

    def interleave(self, *halves: Callable[[], Any]) -> list[Any]:
        """Run them in turns, and return their results. Each must `travel` equally often."""
        running, self._scheduler = [greenlet(half) for half in halves], getcurrent()
        try:
            while True:
                results = [each.switch() for each in running]
                if running[0].dead:
                    return results
        finally:
            self._scheduler = None

    def forward_in_halves(
        self,
        forward: Callable[[ModelInputs], Tensor],
        inputs: ModelInputs,
        idle: Callable[[], None],
    ) -> Tensor:
        """`idle` stands in for the second half of a batch that cannot be cut."""
        self._transfers.finish_launching()
        count, lookahead = len(inputs.tokens), inputs.batch.lookahead
        cut = -(-count // 2)
        cut += 0 if lookahead is None else int(lookahead[cut - 1])  # never within an image
        if cut == count:
            states, _ = self.interleave(partial(forward, inputs), idle)
            return states
        halves = _part(inputs, 0, cut), _part(inputs, cut, count)
        results = self.interleave(*(partial(forward, half) for half, _ in halves))
        states = self._ops.empty(len(inputs.logits_indices), results[0].shape[1])
        for (_, rows), own in zip(halves, results, strict=True):
            if len(rows):
                self._ops.put(states, rows, own)
        self._transfers.finish_launching()  # while the halves' inputs are still alive
        return states


def _part(inputs: ModelInputs, start: int, stop: int) -> tuple[ModelInputs, Tensor]:
    """The inputs of these tokens, and the places of their states among those of the whole step."""

    def within(rows: Tensor) -> Tensor:
        return ((rows >= start) & (rows < stop)).nonzero()[:, 0].int()

    places, embeds = within(inputs.logits_indices), None
    indices = inputs.logits_indices[places] - start if len(places) else places.new_zeros(1)
    if inputs.inputs_embeds and len(own := within(inputs.inputs_embeds[0])):
        embeds = inputs.inputs_embeds[0][own] - start, inputs.inputs_embeds[1][own]
    span, starts = slice(start, stop), inputs.batch.query_starts.tolist()
    windows = {id(batch): batch for batch in inputs.window_batches.values()}  # one for each table
    windows = {key: _cut_batch(batch, starts, start, stop) for key, batch in windows.items()}
    part = ModelInputs(
        inputs.tokens[span],
        _cut_batch(inputs.batch, starts, start, stop),
        indices,
        _cut(inputs.mrope_positions, span),
        _cut(inputs.lora_slots, span),
        embeds,
        {name: windows[id(batch)] for name, batch in inputs.window_batches.items()},
    )
    return part, places


def _cut_batch(batch: Batch, starts: list[int], start: int, stop: int) -> Batch:
    first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop)
    tokens, sequences = slice(start, stop), slice(first, last)
    lengths = batch.lengths[sequences].clone()
    lengths[-1] -= starts[last] - stop
    decodes, common_pages = max(0, min(batch.decodes, last) - first), None
    if batch.common_pages is not None and decodes:
        common_pages = batch.common_pages[first : first + decodes].clone()
        common_pages[0] = 0
    return replace(
        batch,
        positions=batch.positions[tokens],
        slots=batch.slots[tokens],
        query_starts=batch.query_starts[first : last + 1].clamp(start, stop) - start,
        lengths=lengths,
        page_starts=batch.page_starts[sequences],
        decodes=decodes,
        longest_query=min(batch.longest_query, stop - start),
        common_pages=common_pages,
        state_slots=_cut(batch.state_slots, sequences),
        draft_depths=_cut(batch.draft_depths, sequences),
        lookahead=_cut(batch.lookahead, tokens),
    )


def _cut(x: Tensor | None, span: slice) -> Tensor | None:
    return None if x is None else x[span]
