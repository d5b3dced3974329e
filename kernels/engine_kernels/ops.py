"""The operations that model code may call. `reference` defines what each one computes.

Activations are matrices with one row per token. Each row is contiguous, but rows may lie any
distance apart, so a slice of columns is a valid operand.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of `outputs` x `inputs`, laid out as the backend that packed it likes."""

    data: Tensor
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class Batch:
    """Where the tokens of one step belong. Every tensor is int32 and on the device.

    Padding is a one-token sequence of length 0 with slot -1. It stores and reads no KV.
    """

    positions: Tensor
    """[tokens]: each token's position in its sequence."""
    slots: Tensor
    """[tokens]: where each token's KV goes, as page * page_size + offset."""
    query_starts: Tensor
    """[sequences + 1]: each sequence's first row, then the number of rows."""
    lengths: Tensor
    """[sequences]: each sequence's length, this step's tokens included."""
    page_starts: Tensor
    """[sequences]: where each sequence's page numbers begin in `pages`."""
    pages: Tensor
    """The page numbers of all sequences, end to end."""
    decodes: int
    """This many sequences come first and have one token each."""
    longest_query: int
    """The most tokens that any sequence has in this step."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose a token from each row of logits. Every tensor is [rows] and on the device."""

    temperature: Tensor
    """float32. 0 takes the first largest logit."""
    top_k: Tensor
    """int32. Keeps the k largest logits and any that tie with the last. 0 keeps all."""
    top_p: Tensor
    """float32. Of those, keeps the fewest largest, ties included, that hold this share."""
    uniform: Tensor
    """float32 in [0, 1). Picks from the kept tokens' cumulative share, in order of token id."""


class Ops(ABC):
    """A kernel backend.

    One layer's `kv` is [pages, kv_heads, 2, page_size, head_size], keys before values. Pages may
    lie any distance apart. A backend may order the last two axes as it likes, and must expect
    anything, NaN included, in slots that the sequence has not written.

    A page size is a power of two from 16. Hidden, MLP and head sizes are multiples of 16.
    """

    name: str

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = dtype
        self.activation_dtype = dtype
        self.kv_dtype = dtype

    def deferred(self) -> AbstractContextManager[object]:
        """Let the operations in a block run as late as its end.

        Inside it, pass results only to other operations, and keep all other operands alive.
        """
        return nullcontext()

    @abstractmethod
    def pack(self, weight: Tensor) -> Matrix:
        """Copy a weight to the device, in `weight_dtype`."""

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """The row of `table` for each int32 token."""

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """The given int32 rows of `x`."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """`x` times the transposed weight."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        """Add `add` to `x` in place, and return `x` normalized and scaled by a float32 weight."""

    @abstractmethod
    def silu_mul(self, x: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    @abstractmethod
    def rope_and_store(self, qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `rope` is float32 [positions, head_size], cosines then sines. `qkv` may be overwritten.
        """

    @abstractmethod
    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
    ) -> Tensor:
        """Causal attention over each sequence's pages. Padding rows come out as zeros.

        With a `window`, a token sees that many positions, its own included. With a `softcap`,
        scaled scores become softcap * tanh(score / softcap).
        """

    @abstractmethod
    def sample(self, logits: Tensor, how: Sampling, tokens: Tensor, logprobs: Tensor) -> None:
        """Write each row's int32 token, and its float32 logprob under the unchanged logits.

        A row with NaN or +inf still gets a token of the vocabulary, and a logprob of NaN.
        """
