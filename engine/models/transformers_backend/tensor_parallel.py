"""Splitting a transformers model's layers over `--tp` ranks, as its `base_model_tp_plan` says.

Attention's code always sees tensors of the whole model's shapes, with zeros for the heads of other
ranks, so no head count in it has to change. A projection that no plan names is cut by outputs and
gathered, which is right whatever the code around it does.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine.models.shard import Part, Shard
from engine.models.transformers_backend.paged_attention import AttentionCall, HeadSplit

_ROUTERS = "gate", "router"  # small, and too sensitive to quantize
_COLUMN, _ROW, _GATHERED = "colwise", "rowwise", "colwise_gather_output"
_GATED_MLP = {"gate_proj": _COLUMN, "up_proj": _COLUMN, "down_proj": _ROW}
_QKV = dict.fromkeys(("q_proj", "k_proj", "v_proj"), _COLUMN)
_GPT2 = {"c_fc": _COLUMN, "c_proj": _ROW}
_MORE_PLANS = {
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "opt": _QKV | {"out_proj": _ROW, "fc1": _COLUMN, "fc2": _ROW},
    "qwen2_moe": _GATED_MLP,  # for its shared expert
    "stablelm": _QKV | _GATED_MLP | {"o_proj": _ROW},
}
"""By `model_type` and the end of a module's name, for what the config's own plan leaves out."""


class Cut(NamedTuple):
    """A rank's part of a projection, and what the model's code gets from it."""

    style: Literal["whole", "narrow", "padded", "gathered", "summed"] = "whole"
    """"summed" has a part of the inputs. The three before it have a part of the outputs."""
    part: Part = Part(0, 0, 0)


class TensorParallel:
    def __init__(self, config: Any, shard: Shard) -> None:
        self._shard, self._config = shard, config
        self._plan = _MORE_PLANS.get(config.model_type, {}) | (config.base_model_tp_plan or {})
        self._cuts: dict[nn.Module, Cut] = {}
        self._sums_its_heads: set[nn.Module] = set()
        self._as_whole = False

    def add_layers(self, layers: nn.Module, prefix: str) -> None:
        """Choose the cuts of their projections. `prefix` is their name in the model."""
        for path, parent in layers.named_modules(prefix=prefix):
            styles = {
                name: self._style(f"{path}.{name}")
                for name, child in parent.named_children()
                if is_projection(name, child)
            }
            planned = {n: s for n, s in styles.items() if s in (_COLUMN, _ROW)}
            is_attention = "Attention" in type(parent).__name__
            cuts = (self._by_heads if is_attention else self._by_columns)(parent, planned)
            for name, style in styles.items():
                child = getattr(parent, name)
                self._cuts[child] = cuts.get(name) or self._alone(child, style)

    def cut_of(self, projection: nn.Module) -> Cut:
        return self._cuts.get(projection, Cut())

    def own_heads(self, call: AttentionCall) -> AttentionCall:
        """This rank's part of a call that was traced with all heads."""
        if self._shard.tp_size == 1:
            return call
        queries, keys = self._shard.heads(call.query_heads, call.kv_heads)
        gather = None if call.module in self._sums_its_heads else self._shard.all_reduce
        return call._replace(kv_heads=keys.size, split=HeadSplit(queries, keys, gather))

    @contextmanager
    def as_whole(self) -> Iterator[None]:
        """Gather every output, so that the model's code sees what it would on one device."""
        self._as_whole = True
        try:
            yield
        finally:
            self._as_whole = False

    def width(self, cut: Cut, outputs: int) -> int:
        """Of what `join` returns, for a projection with so many outputs in all."""
        return cut.part.size if cut.style == "narrow" and not self._as_whole else outputs

    def join(self, cut: Cut, y: Tensor) -> Tensor:
        """Turn this rank's product into what the model's code gets."""
        style, part = cut
        if style == "summed":
            self._shard.all_reduce(y)
        elif style == "gathered" or (style == "narrow" and self._as_whole):
            return self._shard.gather_columns(y, part)
        elif style == "padded" and self._as_whole:  # Several ranks may have the same KV head.
            holders = self._shard.gather_columns(torch.ones_like(y), part)
            return self._shard.gather_columns(y, part) / holders
        elif style == "padded":
            return F.pad(y, (part.start, part.total - part.stop))
        return y

    def _style(self, name: str) -> str:
        pattern = re.sub(r"\.\d+\.", ".*.", name)
        keys = [key for key in self._plan if pattern.endswith(f".{key}")]
        return self._plan[max(keys, key=len)] if keys else _GATHERED

    def _by_heads(self, attention: nn.Module, styles: dict[str, str]) -> dict[str, Cut]:
        count = self._config.num_attention_heads
        kv_count = getattr(self._config, "num_key_value_heads", None) or count
        (queries, keys), cuts = self._shard.heads(count, kv_count), {}
        for name, style in styles.items():
            outputs, inputs = sizes_of(getattr(attention, name))
            heads = keys if name in ("k_proj", "v_proj") else queries
            if style == _COLUMN and outputs % heads.total == 0:
                cuts[name] = Cut("padded", heads.times(outputs // heads.total))
            elif style == _ROW and inputs % (16 * count) == 0:
                cuts[name] = Cut("summed", queries.times(inputs // count))
                self._sums_its_heads.add(attention)
        return cuts

    def _by_columns(self, mlp: nn.Module, styles: dict[str, str]) -> dict[str, Cut]:
        """Nothing, unless the projections meet at one width."""
        widths = {sizes_of(getattr(mlp, name))[style == _ROW] for name, style in styles.items()}
        if len(widths) != 1 or set(styles.values()) != {_COLUMN, _ROW}:
            return {}
        part = self._shard.intermediate(widths.pop())
        return {n: Cut("summed" if s == _ROW else "narrow", part) for n, s in styles.items()}

    def _alone(self, projection: nn.Module, style: str) -> Cut:
        """A cut that takes whole inputs and gives whole outputs."""
        by_inputs = style.startswith(_ROW)
        size = sizes_of(projection)[by_inputs]
        if not (by_inputs or _COLUMN in style) or size < 16 * self._shard.tp_size:
            return Cut()
        return Cut("summed" if by_inputs else "gathered", self._shard.intermediate(size))


def is_projection(name: str, module: Any) -> bool:
    """Whether it is a linear module that runs on our kernels."""
    return (
        type(module) in (nn.Linear, Conv1D)
        and not any(size % 16 for size in module.weight.shape)
        and name.rpartition(".")[2] not in _ROUTERS
    )


def sizes_of(projection: Any) -> tuple[int, int]:
    """Its outputs and inputs."""
    rows, columns = projection.weight.shape
    return (columns, rows) if isinstance(projection, Conv1D) else (rows, columns)
