"""One rank's shard of a model, with the collectives of tensor and pipeline parallelism."""

from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.config import EngineConfig
from engine.distributed import partition
from engine.distributed.collectives import ProcessGroup, Rendezvous
from engine.distributed.context_parallel import SplitContext
from engine.distributed.expert_parallel import ExpertPlacement, ParallelExperts
from engine.distributed.sequence_parallel import SplitRows
from engine.errors import EngineError
from engine.models.architecture import Architecture, MoEConfig
from engine.models.layout import PageLayout
from engine.models.shard import LocalExperts, Part, Shard, TokenRows
from engine_kernels.ops import Ops
from engine_kernels.weights import Matrix

T = TypeVar("T")


class RankShard(Shard):
    """Ranks are numbered by pipeline stage first. The constructor waits for all other ranks."""

    def __init__(self, config: EngineConfig, ops: Ops, rendezvous: Rendezvous) -> None:
        self.rank, self.world_size, self._ops = rendezvous.rank, config.devices_per_replica, ops
        stage, index = divmod(rendezvous.rank, config.tp)
        everyone = range(self.world_size)
        of_stage, pipeline = (
            everyone[stage * config.tp :][: config.tp],
            everyone[index :: config.tp],
        )
        if config.enable_dp_attention:  # no other rank has a part of its layers
            of_stage, index = of_stage[index : index + 1], 0
        self.is_first_stage, self.is_last_stage = stage == 0, stage == config.pp - 1
        self._pp_position, self._tp_position = (stage, config.pp), (index, len(of_stage))
        self.tp_rank, self.tp_size, self._heads = index, len(of_stage), ""

        self._world = ProcessGroup(rendezvous, "all", everyone, torch.device("cpu"))
        self._tp = ProcessGroup(rendezvous, "layer", of_stage, ops.device)
        self._pp = ProcessGroup(rendezvous, "pipe", pipeline, ops.device)
        parallel = config.enable_expert_parallel
        self.placement = (
            ExpertPlacement(config, ops, self._tp, ParallelExperts) if parallel else None
        )

        if config.cp > 1:
            sharers = of_stage[index - index % config.cp :][: config.cp]
            self.context = SplitContext(ops, ProcessGroup(rendezvous, "kv", sharers, ops.device))
        self.all_rows = TokenRows(self.all_reduce)
        self._split_rows = SplitRows(ops, self._tp) if config.enable_sequence_parallel else None
        self._min_split_rows = max(config.min_overlapped_tokens, config.tp)
        self._needs_native = config.native_only_settings

    def check(self, arch: Architecture) -> None:
        self._needs_native = []
        self.context.check(arch)
        if self._split_rows and arch.gemma4:
            raise EngineError("enable_sequence_parallel cannot serve Gemma 4")

    def layers(self, count: int, together: int = 1) -> range:
        return partition.layers(count, together, *self._pp_position)

    def heads(self, queries: int, keys: int) -> tuple[Part, Part]:
        own = partition.heads(queries, keys, *self._tp_position)
        self._heads = f"heads {own[1].start} to {own[1].stop}"
        return own

    def attention_heads(self, queries: int, keys: int) -> tuple[Part, Part]:
        if (cp := self.context.ranks) == 1:
            return self.heads(queries, keys)
        own = partition.heads(queries, keys, self.tp_rank // cp, self.tp_size // cp)
        self._heads = f"heads {own[1].start} to {own[1].stop}, one position in {cp}"
        return own

    def intermediate(self, size: int) -> Part:
        return partition.intermediate(size, *self._tp_position)

    def vocab(self, count: int) -> Part:
        return partition.vocab(count, *self._tp_position)

    def experts(self, experts: MoEConfig, layer: int) -> LocalExperts:
        return (self.placement.add if self.placement else super().experts)(experts, layer)

    def embed(self, ops: Ops, table: Matrix, vocab: Part, tokens: Tensor) -> Tensor:
        """Vocabulary-parallel embedding: one rank has a token's row, and the others add zeros."""
        if self._tp.size == 1:
            return ops.embed(table, tokens)
        rows = torch.empty_like(tokens)

        def find() -> None:
            torch.clamp(tokens - vocab.start, 0, vocab.size - 1, out=rows)

        def combine(x: Tensor) -> None:
            self._tp.all_reduce(x.masked_fill_((rows + vocab.start != tokens)[:, None], 0))

        ops.call_in_order(find)
        x = ops.embed(table, rows)
        ops.call_in_order(combine, x)
        return x

    def token_rows(self, count: int) -> TokenRows:
        is_large = count >= self._min_split_rows
        return self._split_rows if self._split_rows and is_large else self.all_rows

    def all_reduce(self, x: Tensor) -> None:
        if self._tp.size > 1:
            self._ops.call_in_order(self._tp.all_reduce, x)

    def gather_columns(self, x: Tensor, columns: Part) -> Tensor:
        whole = x.new_empty(len(x), columns.total)

        def gather(own: Tensor) -> None:
            whole.zero_()[:, columns.span] = own
            self._tp.all_reduce(whole)

        self._ops.call_in_order(gather, x)
        return whole

    def gather_logits(self, logits: Tensor, vocab: Part) -> Tensor:
        """Every rank gets all logits and samples the same token, which saves a broadcast."""
        if (ranks := self._tp.size) == 1:
            return logits
        joined = logits.new_empty(len(logits), ranks, -(-vocab.total // ranks))

        def gather(own: Tensor) -> None:
            padded = F.pad(own, (0, joined.shape[2] - vocab.size))
            joined.copy_(self._tp.all_gather(padded).transpose(0, 1))

        self._ops.call_in_order(gather, logits)
        return joined.flatten(1)[:, : vocab.total]

    def receive(self, rows: int, width: int) -> Tensor:
        x = torch.empty(rows, width, dtype=self._ops.activation_dtype, device=self._ops.device)
        self._ops.call_in_order(partial(self._pp.recv, x, self._pp.rank - 1))
        return x

    def send(self, residual: Tensor, hidden: Tensor | None) -> Tensor:
        following = self._pp.rank + 1
        if hidden is None:
            self._ops.call_in_order(lambda a: self._pp.send(a.clone(), following), residual)
        else:
            self._ops.call_in_order(lambda a, b: self._pp.send(a + b, following), residual, hidden)
        return residual

    def all_gather_object(self, value: T, kind: Any) -> list[T]:
        return self._world.all_gather_object(value, kind)

    def check_experts(self) -> None:
        if self._needs_native:  # since `check` was not called
            raise EngineError(f"{self._needs_native[0]} needs a native model")
        if self.placement:
            self.placement.check(self.all_gather_object(list(self.placement.layers), list[int]))

    def describe(self, layout: PageLayout) -> str:
        own = f"{self._heads}{', whole experts' * bool(self.placement)}: {layout.describe()}"
        return "\n".join(self.all_gather_object(own, str))
