"""Keeping the served model's hidden states, from which a draft head predicts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.models.decoder import Decoder
from engine.models.layout import PageLayout
from engine.models.model import Model, ModelInputs, Regions
from engine.models.weight_loader import WeightLoader
from engine.worker.devices.device import Stream
from engine_kernels.ops import Ops


class HiddenStateTap(Model):
    """Wraps a decoder, and keeps the hidden states of every row of its last step in `states`.

    Those are the inputs of `layers`, side by side, or else the final states. Every rank must wrap
    its part alike, since pipeline stages pass them on to the last.
    """

    def __init__(
        self, decoder: Decoder, loader: WeightLoader, max_tokens: int, layers: Sequence[int] = ()
    ) -> None:
        self.decoder, self._ops, self._shard = decoder, loader.ops, loader.shard
        self.vocab_size, self.hidden_size = decoder.vocab_size, decoder.hidden_size
        self.identity, self.uses_mrope = decoder.identity, decoder.uses_mrope
        self.short_rope, self.computes_logits = decoder.short_rope, decoder.computes_logits
        self.reads_regions_in_turn = decoder.reads_regions_in_turn
        self.states = activations(self._ops, max_tokens, max(1, len(layers)) * self.hidden_size)
        self._rows = torch.arange(max_tokens, dtype=torch.int32, device=self._ops.device)
        self._layers, self._must_receive = layers, False
        self._ones = torch.ones(self.hidden_size, dtype=torch.float32, device=self._ops.device)
        if layers:
            decoder.on_layer_input = self._keep

    def layout(self, page_size: int) -> PageLayout:
        return self.decoder.layout(page_size)

    def state_layout(self) -> PageLayout:
        return self.decoder.state_layout()

    def forward(self, inputs: ModelInputs, regions: Regions) -> Tensor:
        rows, self._must_receive = self._rows[: len(inputs.tokens)], not self._shard.is_first_stage
        states = self.decoder.forward(replace(inputs, logits_indices=rows), regions)
        if not self._shard.is_last_stage:
            if self._layers:
                self._shard.send(self.states[: len(rows)], None)
            return states
        if not self._layers:
            self._ops.put(self.states, rows, states)
        return self._ops.take(states, inputs.logits_indices)

    def logits(self, states: Tensor) -> Tensor:
        return self.decoder.logits(states)

    def _keep(self, layer: int, residual: Tensor, hidden: Tensor | None) -> None:
        ops, rows = self._ops, self._rows[: len(residual)]
        if self._must_receive:  # at once, or the stage before would wait for this one's layers
            self._must_receive = False
            received = self._shard.receive(len(rows), self.states.shape[1])
            ops.put(self.states, rows, received)
        for wanted, columns in zip(
            self._layers, self.states.split(self.hidden_size, 1), strict=True
        ):
            if wanted == layer:
                ops.put(columns, rows, self._sum(residual, hidden, rows))

    def _sum(self, residual: Tensor, hidden: Tensor | None, rows: Tensor) -> Tensor:
        ops, kept = self._ops, self._shard.token_rows(len(rows))
        total = kept.take(ops, residual, rows)
        if hidden is not None:
            if self._shard.tp_size > 1:  # each rank may have only some rows
                hidden = kept.take(ops, hidden, rows)
            ops.rms_norm(total, self._ones, 1.0, add=hidden)  # only a norm can add it
        return total


class StepStates:
    """A copy of one step's hidden states. Only the compute stream may read `tensor`."""

    tensor: Tensor

    def __init__(self, compute: Stream, read: Callable[[], Tensor]) -> None:
        # The result of an operation may lie in memory that a graph writes again.
        compute(lambda: setattr(self, "tensor", read().clone()))


def activations(ops: Ops, rows: int, width: int) -> Tensor:
    return torch.zeros(rows, width, dtype=ops.activation_dtype, device=ops.device)
