"""A transformers layer's experts on our kernels, split over ranks as native ones are."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.models.architecture import MoEConfig
from engine.models.shard import Part, fused_rows
from engine.models.transformers_backend.meta_model import UnsupportedModel
from engine.models.transformers_backend.opaque import OpaqueCall, as_rows
from engine.models.transformers_backend.paged_attention import CONTEXT
from engine.models.weight_loader import WeightLoader
from engine_kernels.metadata import Batch, TokenGroups
from engine_kernels.weights import Matrix


class KernelExperts:
    def __init__(
        self, loader: WeightLoader, module: Any, name: str, read_stack: Callable[..., Matrix]
    ) -> None:
        """`read_stack` takes a parameter's name, expert ids, inputs, rows and a `WeightSource`."""
        self._ops, self._shard, self._gate = loader.ops, loader.shard, module._apply_gate
        count, hidden, width = module.down_proj.shape
        layer = int(number[1]) if (number := re.search(r"\.(\d+)\.", name)) else 0
        sizes = MoEConfig(count=count, num_experts_per_tok=1, moe_intermediate_size=width)
        self._local = self._shard.experts(sizes, layer)
        ids, part = self._local.expert_ids, self._local.intermediate
        if (rows := fused_rows(part, part)) is not None:
            self._check_gate(rows, part)
        self._gate_up, self._down = (
            loader.load(partial(read_stack, f"{name}.gate_up_proj", ids, Part.of(hidden), rows)),
            loader.load(partial(read_stack, f"{name}.down_proj", ids, part, None)),
        )
        self._local.set_weights(self._gate_up, self._down)
        self._call = OpaqueCall(self._run)

    def forward(self, x: Tensor, *chosen: Tensor) -> Tensor:
        return self._call([x, *chosen], [], [*x.shape], self._ops.activation_dtype)

    def _check_gate(self, rows: Tensor, part: Part) -> None:
        x = torch.randn(4, 2 * part.total, generator=torch.Generator().manual_seed(0))
        if not torch.allclose(self._gate(x)[:, part.span], self._gate(x[:, rows]), atol=1e-4):
            raise UnsupportedModel(
                "its experts cannot be cut by columns, so tp needs enable_expert_parallel"
            )

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        ops, x, ids = self._ops, as_rows(x, self._ops), topk_ids.int().contiguous()
        batch = context.batch if (context := CONTEXT.get()) else _batch_without_pages(ids)
        rows, groups = self._local.run(ops, self._multiply, x, ids, batch)
        y = ops.combine(rows, groups, topk_weights.float().contiguous())
        self._shard.all_reduce(y)
        return y

    def _multiply(self, x: Tensor, groups: TokenGroups) -> Tensor:
        ops = self._ops
        rows = ops.grouped_linear(ops.take(x, groups.token_rows), self._gate_up, groups)
        return ops.grouped_linear(as_rows(self._gate(rows), ops), self._down, groups)


def _batch_without_pages(topk_ids: Tensor) -> Batch:
    """For a trial run on the model's own attention. Experts read only positions and slots."""
    zeros = topk_ids.new_zeros(len(topk_ids))
    return Batch(zeros, zeros, zeros, zeros, zeros, zeros, decodes=0, longest_query=len(zeros))
