"""Experts under data-parallel attention: tokens travel to their experts' ranks, and back.

Each choice of an expert is one row. Its result returns to the token's own rank, which adds the
rows up as a single device would, so the bits are the same wherever an expert is.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from engine.distributed.collectives import ProcessGroup
from engine.distributed.expert_parallel import ParallelExperts
from engine.distributed.microbatch import Microbatches
from engine.distributed.redundant_experts import Copies
from engine.models.shard import ExpertsFunction, Part
from engine.protocol.stats import ExpertStats
from engine_kernels.metadata import Batch, TokenGroups
from engine_kernels.ops import Ops


@dataclass
class _Delivery:
    """The rows that all ranks have sent to this one."""

    rows: Tensor = field(init=False)
    slots: Tensor = field(init=False)
    """[rows, 1]: each one's expert, as an index in this rank's stacks."""
    sent: list[int] = field(init=False)
    received: list[int] = field(init=False)
    """Numbers of rows, by rank."""


class AllToAllExperts(ParallelExperts):
    """`local_ids` numbers the slots of all ranks in a row, so grouping also sorts by rank."""

    def __init__(
        self,
        microbatches: Microbatches,
        ops: Ops,
        group: ProcessGroup,
        intermediate: Part,
        owned: list[range],
        spares: list[int],
        copies: Copies,
    ) -> None:
        self._microbatches, self._num_received = microbatches, 0
        self._num_slots = [len(own) + count for own, count in zip(owned, spares, strict=True)]
        super().__init__(ops, group, intermediate, owned, spares, copies)

    def set_function(self, experts: ExpertsFunction, width: int) -> None:
        self._experts, self._width = experts, width

    def run(
        self,
        ops: Ops,
        experts: ExpertsFunction,
        x: Tensor,
        topk_ids: Tensor,
        batch: Batch,
        shared: int = 0,
    ) -> tuple[Tensor, TokenGroups]:
        groups = ops.group(self.local_ids(topk_ids, batch), sum(self._num_slots))
        rows = ops.take(x, groups.token_rows)
        self._exchange(rows, groups.starts)
        return rows, groups

    def serve_others(self) -> None:
        """This layer's part in a step in which this rank has no tokens."""
        rows = torch.empty(
            0, self._width, dtype=self._ops.activation_dtype, device=self._ops.device
        )
        self._exchange(rows, self._slot_table.new_zeros(1 + sum(self._num_slots)))

    def reset_load(self) -> None:
        super().reset_load()
        self._num_received = 0

    def stats(self) -> ExpertStats:
        """`tokens` counts only this rank's requests."""
        stats = super().stats()
        stats.tokens_by_rank = [self._num_received]
        return stats

    def _exchange(self, rows: Tensor, starts: Tensor) -> None:
        """Replace `rows` with their experts' results."""
        ops, got = self._ops, _Delivery()
        self._microbatches.travel(partial(self._dispatch, rows, starts, got))
        if len(results := got.rows):
            groups = ops.group(got.slots, len(self.expert_ids))
            results = ops.take(self._experts(got.rows, groups), groups.sorted_rows[:, 0])
        self._microbatches.travel(
            partial(self._group.all_to_all, results, got.received, rows, got.sent)
        )

    def _dispatch(self, rows: Tensor, starts: Tensor, got: _Delivery) -> None:
        """The counts go first, since the host must know how many rows will come."""
        group, own, counts = self._group, len(self.expert_ids), starts.diff()
        coming = counts.new_empty(group.size * own)
        group.all_to_all(counts, self._num_slots, coming, [own] * group.size)
        got.sent = [int(part.sum()) for part in counts.cpu().split(self._num_slots)]
        got.received = coming.view(group.size, own).sum(1).tolist()
        total = sum(got.received)
        slots = torch.arange(own, dtype=torch.int32, device=rows.device).repeat(group.size)
        got.slots = slots.repeat_interleave(coming, output_size=total)[:, None]
        got.rows = rows.new_empty(total, rows.shape[1])
        group.all_to_all(rows, got.sent, got.rows, got.received)
        self._num_received += total

    def _total(self, by_rank: Tensor) -> Tensor:
        return by_rank.sum(0)

    def _first_slots(self) -> dict[int, int]:
        return dict(enumerate(accumulate(self._num_slots[:-1], initial=0)))
