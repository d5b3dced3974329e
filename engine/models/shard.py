"""The part of a model that one device holds. `Shard` is the whole, and `RankShard` splits it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from engine.models.architecture import Architecture, MoEConfig
from engine.models.layout import PageLayout
from engine.models.model import Model, ModelInputs, Regions
from engine_kernels.metadata import Batch, TokenGroups
from engine_kernels.ops import Ops
from engine_kernels.weights import Matrix

T = TypeVar("T")

Product = Callable[[Tensor, TokenGroups | None], Tensor]
"""A `Linear`, given its input and the tokens' adapters."""


ExpertsFunction = Callable[[Tensor, TokenGroups], Tensor]
"""Applies a layer's local experts to tokens, and gives a row for each choice of an expert."""


class Part(NamedTuple):
    """The range from `start` to `stop` out of `total` items, such as a layer's heads."""

    total: int
    start: int
    stop: int

    @classmethod
    def of(cls, size: "int | Part") -> "Part":
        """An integer means all of that many."""
        return cls(size, 0, size) if isinstance(size, int) else size

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def times(self, width: int) -> "Part":
        return Part(self.total * width, self.start * width, self.stop * width)


def fused_rows(*parts: Part) -> Tensor | None:
    """The rows that these parts select from a fused weight, or None if they select all."""
    rows, first = [], 0
    for part in parts:
        rows.append(torch.arange(first + part.start, first + part.stop))
        first += part.total
    return torch.cat(rows) if sum(part.size for part in parts) < first else None


class LocalExperts:
    """The experts of one layer that this device holds, and its part of their intermediate size."""

    def __init__(self, expert_ids: Sequence[int], intermediate: Part) -> None:
        self.expert_ids, self.intermediate = expert_ids, intermediate

    def set_weights(self, *stacks: Matrix) -> None:
        """Called with their loaded weights, stacked in the order of `expert_ids`."""

    def set_function(self, experts: ExpertsFunction, width: int) -> None:
        """Called with what `run` will be given, and the width of a token's row."""

    def run(
        self,
        ops: Ops,
        experts: ExpertsFunction,
        x: Tensor,
        topk_ids: Tensor,
        batch: Batch,
        shared: int = 0,
    ) -> tuple[Tensor, TokenGroups]:
        """The operands of `Ops.combine`. The stacks end in so many `shared` experts."""
        groups = ops.group(self.local_ids(topk_ids, batch), len(self.expert_ids) + shared)
        return experts(x, groups), groups

    def local_ids(self, topk_ids: Tensor, batch: Batch) -> Tensor:
        """Map expert ids to indices in the stacks, or to -1 where another rank computes them."""
        return topk_ids


class Context:
    """The positions of each sequence whose KV this device keeps: all, unless `--cp` splits them."""

    ranks = 1

    def check(self, arch: Architecture) -> None:
        """Refuse a model that it cannot serve."""

    def for_storing(self, batch: Batch) -> Batch:
        """With the slots of this device's pages."""
        return batch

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
        """This device's term of the result, which is a sum over the ranks."""
        return ops.attention(queries, kv, batch, scale, window, softcap, sinks)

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
        """Likewise."""
        return ops.projected_latent_attention(queries, rotated, kv, batch, weights, heads, scale)


class TokenRows:
    """The rows of the residual that this device keeps: all, unless it is sequence-parallel."""

    def __init__(self, all_reduce: Callable[[Tensor], None] = lambda _: None) -> None:
        self._all_reduce = all_reduce

    def rms_norm(
        self, ops: Ops, residual: Tensor, weight: Tensor, eps: float, add: Tensor | None
    ) -> Tensor:
        """All rows, which may still be arriving. Give them first to a `Linear`, or to `arrived`."""
        return ops.rms_norm(residual, weight, eps, add)

    def as_they_arrive(self, product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`product(x)`, for a product that treats each row by itself."""
        return product(x)

    def arrived(self, x: Tensor) -> Tensor:
        return x

    def reduce(self, product: Product, x: Tensor, loras: TokenGroups | None) -> Tensor:
        """The `sum` of a row-parallel product."""
        return self.sum(product(x, loras))

    def sum(self, x: Tensor) -> Tensor:
        """The kept rows of the sum over the tensor-parallel ranks. It may overwrite `x`."""
        self._all_reduce(x)
        return x

    def take(self, ops: Ops, x: Tensor, rows: Tensor) -> Tensor:
        """Some rows of the residual or of a `sum`, wherever they are kept."""
        return ops.take(x, rows)


class Shard:
    """On a single device, every part is the whole and every collective does nothing."""

    rank, world_size, tp_rank, tp_size = 0, 1, 0, 1
    is_first_stage = is_last_stage = True
    context, all_rows = Context(), TokenRows()
    has_own_requests = False
    """Other ranks run other requests, as under data-parallel attention."""

    def check(self, arch: Architecture) -> None:
        """Refuse a native model that cannot be split in this way."""

    def layers(self, count: int, together: int = 1) -> range:
        """This stage's layers. The last stage has at least `together`."""
        return range(count)

    def heads(self, queries: int, keys: int) -> tuple[Part, Part]:
        return Part.of(queries), Part.of(keys)

    def attention_heads(self, queries: int, keys: int) -> tuple[Part, Part]:
        """Unlike a recurrent layer's heads, these are shared by the ranks of one `context`."""
        return self.heads(queries, keys)

    def intermediate(self, size: int) -> Part:
        return Part.of(size)

    def vocab(self, count: int) -> Part:
        return Part.of(count)

    def experts(self, experts: MoEConfig, layer: int) -> LocalExperts:
        return LocalExperts(range(experts.count), self.intermediate(experts.moe_intermediate_size))

    # Within a step

    def forward(self, model: Model, inputs: ModelInputs, regions: Regions) -> Tensor:
        """The whole step, which a rank may run as microbatches."""
        return model.forward(inputs, regions)

    def embed(self, ops: Ops, table: Matrix, vocab: Part, tokens: Tensor) -> Tensor:
        return ops.embed(table, tokens)

    def token_rows(self, count: int) -> TokenRows:
        """For a step of this many tokens."""
        return self.all_rows

    def all_reduce(self, x: Tensor) -> None:
        """Sum in place over the tensor-parallel ranks."""

    def gather_columns(self, x: Tensor, columns: Part) -> Tensor:
        """Whole rows, of which `x` is this rank's `columns`."""
        return x

    def gather_logits(self, logits: Tensor, vocab: Part) -> Tensor:
        return logits

    def receive(self, rows: int, width: int) -> Tensor:
        """Receive the hidden states from the previous pipeline stage."""
        raise NotImplementedError

    def send(self, residual: Tensor, hidden: Tensor | None) -> Tensor:
        """Send the hidden states to the next pipeline stage. Returns `residual`."""
        raise NotImplementedError

    # Between steps

    def all_gather_object(self, value: T, kind: Any) -> list[T]:
        """Every rank's `value`, decoded as the type `kind`. All ranks must call this."""
        return [value]

    def check_experts(self) -> None:
        """Refuse an expert placement that does not fit the loaded model. All ranks call this."""

    def describe(self, layout: PageLayout) -> str:
        """The page layout of all ranks, as it enters page keys."""
        return layout.describe()


UNSHARDED = Shard()
