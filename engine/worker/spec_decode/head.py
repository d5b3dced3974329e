"""The base of MTP and EAGLE heads, which predict from the served model's hidden states."""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from engine.models.mixer import RopeTable
from engine.models.model import Model, ModelInputs, Regions
from engine.worker.spec_decode.hidden_states import activations
from engine_kernels.ops import Ops
from engine_kernels.weights import Matrix


class DraftHead(Model):
    """From a token's hidden state and the next token, it predicts the one after.

    Before a step, each row's state must be put in `states`, and its position in `positions`. The
    step leaves the states from which to predict one token further in `next_states`.
    """

    num_modules = 1
    """The first module drafts the first token, and so on. The last drafts all the rest."""
    module = 0
    """The one that the next step runs."""
    _output: Matrix
    _rope_table: Tensor

    def __init__(self, ops: Ops, hidden_size: int, max_tokens: int) -> None:
        self._ops, self.hidden_size, self.identity = ops, hidden_size, {}
        self.states = activations(ops, max_tokens, hidden_size)
        self.next_states = torch.zeros_like(self.states)
        self._rows = torch.arange(max_tokens, dtype=torch.int32, device=ops.device)
        self.positions = torch.zeros_like(self._rows)
        self._pairs = activations(ops, max_tokens, 2 * hidden_size)

    def read_states(self, tapped: Tensor) -> Tensor:
        """Its first `states`, from what a `HiddenStateTap` kept."""
        return tapped

    def target_token(self, token: int) -> int:
        """The served model's id for a token that it has sampled."""
        return token

    def forward(self, inputs: ModelInputs, regions: Regions) -> Tensor:
        count = len(inputs.tokens)
        batch = replace(inputs.batch, positions=self.positions[:count])
        rope = RopeTable(self._rope_table, batch, {}, {})
        final, carried = self._predict(inputs.tokens, self.states[:count], regions, rope)
        self._ops.put(self.next_states, self._rows[:count], carried)
        return self._ops.take(final, inputs.logits_indices)

    def logits(self, states: Tensor) -> Tensor:
        """Not scaled or capped as the model's may be, since a head takes only the likeliest."""
        return self._ops.linear(states, self._output)

    @abstractmethod
    def _predict(
        self, tokens: Tensor, states: Tensor, regions: Regions, rope: RopeTable
    ) -> tuple[Tensor, Tensor]:
        """For every row, the states that give its logits, and those for `next_states`."""

    def _side_by_side(self, left: Tensor, right: Tensor) -> Tensor:
        for half, values in zip(self._pairs.chunk(2, 1), (left, right), strict=True):
            self._ops.put(half, self._rows[: len(left)], values)
        return self._pairs[: len(left)]
