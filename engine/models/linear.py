"""The linear layer, with fused modules, tensor parallelism and LoRA."""

from collections.abc import Mapping

import torch
from torch import Tensor

from engine.models.adapters.lora_target import LoRATarget
from engine.models.shard import Part
from engine.models.weight_loader import WeightLoader, WeightSource
from engine_kernels.metadata import TokenGroups
from engine_kernels.ops import Activation
from engine_kernels.weights import Matrix


class Linear(LoRATarget):
    """Modules that share an input, such as q, k and v, fused into one matrix multiplication.

    With a `Part` of the inputs it is row-parallel: the result is a partial sum, and only the first
    rank adds the bias. Given a `stack`, it loads no weight and uses the last one there.
    """

    def __init__(
        self,
        loader: WeightLoader,
        inputs: int | Part,
        outputs: Mapping[str, int],
        bias: bool = False,
        order: Tensor | None = None,
        stack: Matrix | None = None,
    ) -> None:
        super().__init__(Part.of(inputs), outputs, slice(None) if order is None else order)
        self._ops, self._shard = loader.ops, loader.shard
        self._adds_bias = isinstance(inputs, int) or loader.shard.tp_rank == 0
        self._in_stack, self._loaded = stack is not None, stack or loader.load(self._read_weight)
        self._bias = loader.load(self._read_bias) if bias else None
        loader.lora_targets.append(self)

    def __call__(self, x: Tensor, loras: TokenGroups | None) -> Tensor:
        y = self._shard.token_rows(x.shape[0]).as_they_arrive(self._product, x)
        if loras and self.lora:
            self._ops.add_lora(x, y, self.lora, loras)
        return y

    def gated(self, x: Tensor, loras: TokenGroups | None, activation: Activation) -> Tensor:
        """The activation of the first half of its outputs, times the second half."""
        if loras and self.lora:
            y = self(x, loras)
            return self._ops.silu_mul(y) if activation == "silu" else self._ops.gelu_mul(y)
        return self._shard.token_rows(x.shape[0]).as_they_arrive(
            lambda rows: self._ops.gated_linear(rows, self._weight, self._bias, activation), x
        )

    def for_norm(self, x: Tensor, loras: TokenGroups | None) -> Tensor:
        """Its result, for a caller that only passes it to `rms_norm` as `add`."""
        if self._bias is not None or (loras and self.lora):
            return self(x, loras)
        return self._ops.linear_for_norm(x, self._weight)

    def _product(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self._weight, self._bias)

    @property
    def _weight(self) -> Matrix:
        # A view cannot be kept, since sleeping moves the stack's memory.
        return self._loaded.select(-1) if self._in_stack else self._loaded

    def _read_weight(self, source: WeightSource) -> Matrix:
        return self._ops.pack(source.joined(self.output_sizes, self.input_range, self.output_order))

    def _read_bias(self, source: WeightSource) -> Tensor:
        parts = [source.checkpoint.take(f"{name}.bias", n) for name, n in self.output_sizes.items()]
        bias = torch.cat(parts)[self.output_order].to(self._ops.device, self._ops.activation_dtype)
        return bias if self._adds_bias else bias.zero_()
