"""Expert parallelism: each rank owns a range of whole experts, and may hold copies of others.

All ranks of a layer already have every token, so there is no all-to-all. Each rank computes the
tokens routed to its experts, and the layer's all-reduce adds up the results.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.distributed.collectives import ProcessGroup
from engine.distributed.partition import evenly, whole_items
from engine.distributed.redundant_experts import Copies, check_copies, choose_copies, read_copies
from engine.errors import EngineError
from engine.models.architecture import MoEConfig
from engine.models.shard import LocalExperts, Part
from engine.protocol.stats import ExpertStats
from engine_kernels.metadata import Batch
from engine_kernels.ops import Ops
from engine_kernels.weights import Matrix

_PERIOD = 120  # a token's position modulo this picks the copy, so batching cannot change it


class ExpertPlacement:
    """The experts of all layers on this rank. Change them between steps, on the compute stream."""

    def __init__(
        self,
        config: EngineConfig,
        ops: Ops,
        group: ProcessGroup,
        make_layer: Callable[..., "ParallelExperts"],
    ) -> None:
        self.layers: dict[int, ParallelExperts] = {}
        self._ops, self._group, self._make_layer = ops, group, make_layer
        self._file = config.expert_placement
        self._listed = read_copies(Path(self._file).expanduser()) if self._file else {}
        self._redundant = (config.eplb.num_redundant_experts or config.tp) if config.eplb else 0

    def add(self, experts: MoEConfig, layer: int) -> "ParallelExperts":
        ranks = range(self._group.size)
        owned = [whole_items(experts.count, rank, len(ranks), "tp", "experts") for rank in ranks]
        copies = self._listed.get(layer, [[] for _ in ranks])
        try:
            check_copies(copies, owned)
        except ValueError as error:
            raise EngineError(f"{self._file}, layer {layer}: {error}") from None
        if self._redundant > (most := experts.count * (len(ranks) - 1)):
            raise EngineError(f"num_redundant_experts can be at most {most} for this model and tp")
        # The later ranks may have fewer experts of their own, so they get any extra slots.
        even = [evenly(self._redundant, rank, len(ranks)).size for rank in reversed(ranks)]
        spares = [max(count, len(listed)) for count, listed in zip(even, copies, strict=True)]
        width = Part.of(experts.moe_intermediate_size)
        self.layers[layer] = self._make_layer(self._ops, self._group, width, owned, spares, copies)
        return self.layers[layer]

    def check(self, layers_by_rank: list[list[int]]) -> None:
        layers = {layer for layers in layers_by_rank for layer in layers}
        if not layers:
            raise EngineError("enable_expert_parallel needs a model with experts")
        if unknown := self._listed.keys() - layers:
            raise EngineError(f"{self._file}: the model has no experts in layer {min(unknown)}")

    def apply(self, method: Callable[["ParallelExperts"], None]) -> None:
        for layer in self.layers.values():
            method(layer)

    def stats(self) -> dict[str, ExpertStats]:
        """By layer. `tokens_by_rank` holds only this rank's count."""
        return {str(number): layer.stats() for number, layer in self.layers.items()}


class ParallelExperts(LocalExperts):
    def __init__(
        self,
        ops: Ops,
        group: ProcessGroup,
        intermediate: Part,
        owned: list[range],
        spares: list[int],
        copies: Copies,
    ) -> None:
        own, count = owned[group.rank], owned[-1].stop
        super().__init__([*own, *[own.start] * spares[group.rank]], intermediate)
        self._ops, self._group = ops, group
        self._owned, self._spares, self._copies = owned, spares, copies
        self._slot_table = torch.full((count, _PERIOD), -1, dtype=torch.int32, device=ops.device)
        self._tokens = torch.zeros(count, dtype=torch.int64, device=ops.device)
        self._at_rebalance = torch.zeros_like(self._tokens)  # `_tokens` at the last rebalancing
        self._computed = self._tokens.new_zeros(())
        self._write_slot_table([[] for _ in owned])

    def set_weights(self, *stacks: Matrix) -> None:
        self._tensors = [tensor for stack in stacks for tensor in stack.tensors]
        sizes = torch.tensor([sum(tensor[0].nbytes for tensor in self._tensors)])
        if (
            any(self._spares)
            and len(self._group.all_gather(sizes.to(self._ops.device)).unique()) > 1
        ):
            raise EngineError("experts must be quantized alike to be copied between ranks")

    def local_ids(self, topk_ids: Tensor, batch: Batch) -> Tensor:
        ids = torch.empty_like(topk_ids)
        self._ops.call_in_order(partial(self._lookup, ids), topk_ids, batch.positions, batch.slots)
        return ids

    def refresh(self) -> None:
        """Copy every redundant expert from its owner again, after the weights have changed."""
        self._apply_copies(self._copies, [[] for _ in self._owned])

    def rebalance(self) -> None:
        tokens = self._total(self._group.all_gather(self._tokens - self._at_rebalance)).tolist()
        self._at_rebalance.copy_(self._tokens)
        self._apply_copies(choose_copies(tokens, self._owned, self._spares), self._copies)

    def reset_load(self) -> None:
        for counts in (self._tokens, self._at_rebalance, self._computed):
            counts.zero_()

    def stats(self) -> ExpertStats:
        holders = self._holders(self._copies)
        return ExpertStats(self._tokens.tolist(), list(map(len, holders)), [int(self._computed)])

    def _total(self, by_rank: Tensor) -> Tensor:
        """The load of each expert, from the ranks' counts. Here each has counted every token."""
        return by_rank[0]

    def _first_slots(self) -> dict[int, int]:
        """For each rank whose slots `local_ids` names, the number of its first."""
        return {self._group.rank: 0}

    def _lookup(self, ids: Tensor, topk_ids: Tensor, positions: Tensor, slots: Tensor) -> None:
        ids.copy_(self._slot_table[topk_ids, positions[:, None] % _PERIOD])
        counted = (slots >= 0)[:, None].expand_as(topk_ids)  # not padding, nor a second pass
        self._tokens.index_add_(0, topk_ids.flatten(), counted.flatten().long())
        self._computed += ((ids >= 0) & counted).sum()

    def _apply_copies(self, copies: Copies, present: Copies) -> None:
        """All ranks make the transfers in the same order, which rules out a deadlock."""
        for rank, experts in enumerate(copies):
            for spare, expert in enumerate(experts):
                if present[rank][spare : spare + 1] != [expert]:
                    self._move(expert, rank, len(self._owned[rank]) + spare)
        self._copies = copies
        self._write_slot_table(copies)

    def _move(self, expert: int, rank: int, slot: int) -> None:
        owner = next(owner for owner, own in enumerate(self._owned) if expert in own)
        for tensor in self._tensors:
            if self._group.rank == owner:
                self._group.send(tensor[expert - self._owned[owner].start], rank)
            elif self._group.rank == rank:
                self._group.recv(tensor[slot], owner)

    def _write_slot_table(self, copies: Copies) -> None:
        """Update the table from expert to local slot in place, since captured graphs read it."""
        ids, holders = torch.full_like(self._slot_table, -1, device="cpu"), self._holders(copies)
        for rank, first in self._first_slots().items():
            for slot, expert in enumerate([*self._owned[rank], *copies[rank]], first):
                ids[expert, holders[expert].index(rank) :: len(holders[expert])] = slot
        self._slot_table.copy_(ids)

    def _holders(self, copies: Copies) -> list[list[int]]:
        holders = [[rank] for rank, own in enumerate(self._owned) for _ in own]
        for rank, experts in enumerate(copies):
            for expert in experts:
                holders[expert].append(rank)
        return holders
