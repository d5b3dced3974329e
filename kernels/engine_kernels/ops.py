"""The operations that model code may call. `reference` defines what each one computes.

Activations are matrices with one row per token. Each row is contiguous, but rows may lie any
distance apart, so a slice of columns is a valid operand.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from torch import Tensor

from engine_kernels.constants import KV_TRAILER
from engine_kernels.encoder_ops import EncoderOps
from engine_kernels.metadata import Batch, Routing, Sampling, TokenGroups
from engine_kernels.requests import LogitsState, StepRows
from engine_kernels.weights import Format, LoRAStacks, Matrix, Weight

Activation = Literal["silu", "gelu_pytorch_tanh"]
"""Of a gated MLP: what `silu_mul` or `gelu_mul` does."""

Gate = Literal["identity", "relu", "sigmoid", "silu", "gelu_pytorch_tanh"]


class UnsupportedModel(ValueError):
    """The chosen kernels cannot serve this model. The message says what to choose instead."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Ops(EncoderOps):
    """A kernel backend. It must define every operation, or it cannot be constructed.

    One layer's `kv` is [pages, kv_heads, 2, page_size, head_size], keys before values. Pages may
    lie any distance apart. A backend may order the last two axes as it likes, and must expect
    anything, NaN included, in slots that the sequence has not written.

    With a `kv_format`, `kv` is uint8, and its last axis is a head's codes and KV_TRAILER.
    `reference.kv` defines the rounding.

    A page size is a power of two from 16. Hidden, MLP and head sizes are multiples of 16.
    """

    name: str
    batch_invariant = False
    """Whether a row's bits are the same in any batch and under any chunking."""
    fuses_shared_expert = False
    """Whether a shared expert is best computed as one more routed expert."""
    quantize_activations = False
    """Whether products with 8-bit weights round `x` as `reference.activations` does."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_format: Format | None = None
    ) -> None:
        self.device = device
        self.weight_dtype = dtype
        self.activation_dtype = dtype
        self.kv_dtype = torch.uint8 if kv_format else dtype
        self.kv_format = kv_format

    def kv_width(self, head_size: int) -> int:
        """The last axis of `kv`."""
        if not self.kv_format:
            return head_size
        return (head_size // 2 if self.kv_format == "int4" else head_size) + KV_TRAILER

    def head_size(self, kv: Tensor) -> int:
        if not self.kv_format:
            return kv.shape[-1]
        return (kv.shape[-1] - KV_TRAILER) * (2 if self.kv_format == "int4" else 1)

    def deferred(self) -> AbstractContextManager[object]:
        """Let the operations in a block run as late as its end.

        Inside it, pass results only to other operations, and keep all other operands alive.
        """
        return nullcontext()

    def call_in_order(self, work: Callable[..., object], *operands: Tensor) -> None:
        """Call `work(*operands)`, which uses plain torch, in order with the kernels around it.

        It may be deferred or captured as they are, so it gives its results by writing to tensors.
        """
        work(*operands)

    def empty(self, rows: int, columns: int) -> Tensor:
        """Activations for `call_in_order` to fill. Like any result, they may be dropped early."""
        return torch.empty(rows, columns, dtype=self.activation_dtype, device=self.device)

    # Matrix products. With integer weights, a backend may round each row of `x` to 8 bits.

    @abstractmethod
    def pack(self, weight: Weight) -> Matrix:
        """Copy a weight to the device: as it is quantized, or else in `weight_dtype`."""

    @abstractmethod
    def stack(self, weights: Sequence[Weight]) -> Matrix:
        """Pack weights of one shape and format, one for each group or head."""

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """The row of `table` for each int32 token."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """`x` times the transposed weight, plus a bias in `activation_dtype`."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, stack: Matrix, groups: TokenGroups) -> Tensor:
        """Each group's rows times its own weight. Rows in no group may hold and give anything."""

    @abstractmethod
    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        """Each head of each row times its own weight, which is not quantized."""

    # Fused products. Each gives the bits that its parts give one after another.

    @abstractmethod
    def gated_linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation
    ) -> Tensor:
        """`linear`, and then `silu_mul` or `gelu_mul`."""

    @abstractmethod
    def gated_experts(
        self, x: Tensor, stack: Matrix, groups: TokenGroups, activation: Activation
    ) -> Tensor:
        """`take` of the groups' `token_rows`, `grouped_linear`, and `silu_mul` or `gelu_mul`."""

    @abstractmethod
    def linear_for_norm(self, x: Tensor, weight: Matrix) -> Tensor:
        """`linear`, in a form that only `rms_norm` can take, as `add`. It may finish the sums."""

    # Rows

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """The given int32 rows of `x`."""

    @abstractmethod
    def put(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        """Write `values` over the given int32 rows of `x`."""

    @abstractmethod
    def gather_mrope(self, table: Tensor, positions: Tensor, axes: Tensor) -> Tensor:
        """out[row, column] is the float32 table[positions[row, axes[column]], column]."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float, softcap: float = 0.0) -> None:
        """Multiply rows of any width in place, then make them softcap * tanh(x / softcap)."""

    @abstractmethod
    def add(self, x: Tensor, other: Tensor) -> None:
        """Add `other` to `x` in place."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        """Add `add` to `x` in place, and return `x` normalized and scaled by a float32 weight."""

    @abstractmethod
    def head_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        """Normalize each row's first heads in place. `weight` is float32 [heads, head_size]."""

    @abstractmethod
    def silu_mul(self, x: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    @abstractmethod
    def gelu_mul(self, x: Tensor) -> Tensor:
        """The same, with GELU in its tanh form."""

    @abstractmethod
    def clamped_swiglu(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        """gate * sigmoid(alpha * gate) * (up + 1), of each row's halves.

        First, gate is clamped to at most `limit`, and up to within `limit` of zero.
        """

    @abstractmethod
    def multiply(self, x: Tensor, gate: Tensor, activation: Gate) -> Tensor:
        """`x` times the activation of `gate`, which is as wide as `x` or has one column."""

    # Experts and adapters

    @abstractmethod
    def route(self, logits: Tensor, config: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's int32 experts, best first, and their float32 weights.

        A float32 `bias` on the scores changes which are chosen, and not the weights. A row with NaN
        still gets valid experts.
        """

    @abstractmethod
    def group(self, topk_ids: Tensor, count: int) -> TokenGroups:
        """Sort contiguous int32 [tokens, k] ids into `count` groups. -1 is in no group."""

    @abstractmethod
    def add_grouped_bias(self, x: Tensor, biases: Tensor, groups: TokenGroups) -> None:
        """Add a row of contiguous float32 `biases` to each group's rows. Others may change too."""

    @abstractmethod
    def combine(
        self, x: Tensor, groups: TokenGroups, weights: Tensor | None, into: Tensor | None = None
    ) -> Tensor:
        """Sum each token's rows of `x`, times `weights` if given, onto zeros or onto `into`."""

    @abstractmethod
    def store_routing(self, topk_ids: Tensor, pages: Tensor, batch: Batch) -> None:
        """Write each token's int32 row to its slot in int16 [pages, page_size, k]."""

    @abstractmethod
    def add_lora(self, x: Tensor, y: Tensor, stacks: LoRAStacks, groups: TokenGroups) -> None:
        """Add each token's LoRA result to `y`. `groups` are the slots. Ranks are at most 512."""

    # Attention

    @abstractmethod
    def rope_and_store(self, qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `rope` is float32 [positions, width], cosines then sines. It rotates the first `width` of
        each head, a multiple of 8 that may be 0. `qkv` may be overwritten. With a `kv_format`,
        queries and keys then go through `reference.kv.spread`. If `kv` is cut to no heads, `qkv`
        has only queries, and nothing is stored.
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
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over each sequence's pages. Padding rows come out as zeros.

        With a `window`, a token sees that many positions, its own included. With a `softcap`,
        scaled scores become softcap * tanh(score / softcap). `batch.lookahead` adds to a window.
        `sinks` is float32 [heads]: one more score in each head's softmax, which has no value.
        """

    @abstractmethod
    def rope_and_store_latent(
        self, queries: Tensor, latent: Tensor, key: Tensor, rope: Tensor, kv: Tensor, batch: Batch
    ) -> Tensor:
        """Rotate and return the queries, and write each `latent` and rotated `key` to its slot.

        The queries' heads and the one key are as wide as `rope`, and may be overwritten. Here `kv`
        is [pages, page_size, latent + key] and never quantized.
        """

    @abstractmethod
    def latent_attention(
        self, queries: Tensor, rotated: Tensor, kv: Tensor, batch: Batch, heads: int, scale: float
    ) -> Tensor:
        """Causal attention in which all heads share each slot, and the latents are the values.

        A score is a head of `queries` times the latent, plus that of `rotated` times the key.
        """

    def projected_latent_attention(
        self,
        queries: Tensor,
        rotated: Tensor,
        kv: Tensor,
        batch: Batch,
        weights: tuple[Matrix, Matrix],
        heads: int,
        scale: float,
    ) -> Tensor:
        """`latent_attention` between two `head_linear`s. A backend may regroup the products."""
        absorbed = self.head_linear(queries, weights[0])
        out = self.latent_attention(absorbed, rotated, kv, batch, heads, scale)
        return self.head_linear(out, weights[1])

    # Sparse attention

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """LayerNorm, with a float32 weight and bias."""

    @abstractmethod
    def select_slots(
        self,
        queries: Tensor,
        rotated: Tensor,
        weights: Tensor,
        keys: Tensor,
        batch: Batch,
        top_k: int,
        max_length: int,
    ) -> Tensor:
        """The int32 slots of each token's `top_k` best positions up to its own, in order, then -1.

        Heads meet `keys` as in `latent_attention`. A score is the sum of their products' ReLUs,
        each times its column of `weights`. Of equal scores, the earlier position wins. No sequence
        is longer than `max_length`.
        """

    @abstractmethod
    def sparse_latent_attention(
        self, queries: Tensor, rotated: Tensor, kv: Tensor, slots: Tensor, heads: int, scale: float
    ) -> Tensor:
        """`latent_attention` over the slots from `select_slots`. A row with none gives zeros."""

    # Recurrent layers. `states` is float32 [slots, ...], with slots any distance apart, and `batch`
    # says which slot each sequence reads and writes. Parameters are contiguous float32. Padding
    # rows come out as zeros.

    @abstractmethod
    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor, states: Tensor, batch: Batch, silu: bool
    ) -> Tensor:
        """Convolve each channel over its sequence's tokens, add `bias`, and perhaps apply SiLU.

        `weight` is [width, channels], oldest token first, with a width from 2 to MAX_CONV_WIDTH.
        A slot holds the last inputs, as [width - 1, channels].
        """

    @abstractmethod
    def gated_delta_rule(
        self, qkv: Tensor, ba: Tensor, decay: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        """Each token decays a head's state, corrects its value for the key, and reads the query.

        A slot is [heads, value_size, key_size], and a backend may order the last two axes as it
        likes. Consecutive heads may share a query and a key, which are normalized here. `ba` has
        each head's logit of beta, then each head's step. `decay` is [2, heads]: A, and dt_bias.
        """

    @abstractmethod
    def selective_scan(
        self, xbc: Tensor, dt: Tensor, params: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        """Mamba2: each token decays a head's state, adds the outer product of x and B, and reads C.

        A slot is [heads, head_size, state_size], and a backend may order the last two axes as it
        likes. Consecutive heads may share B and C. `params` is [5, heads]: A, dt_bias, D, and the
        least and the most that a step may be.
        """

    # Before and after the forward pass. `requests` is the table that `requests.py` describes.

    @abstractmethod
    def prepare_inputs(self, requests: Tensor, rows: StepRows, page_size: int) -> None:
        """Fill in `rows` from the requests' records."""

    @abstractmethod
    def process_logits(self, logits: Tensor, rows: StepRows, state: LogitsState) -> Tensor:
        """Float32 logits after penalties, biases and masks. Only PROCESSED rows are defined.

        A draft's row counts the drafts up to its own as part of the reply.
        """

    @abstractmethod
    def sample(self, logits: Tensor, params: Sampling, tokens: Tensor, logprobs: Tensor) -> None:
        """Write each row's int32 token, and its float32 logprob under the unchanged logits.

        A row with NaN or +inf still gets a token of the vocabulary, and a logprob of NaN.
        """

    @abstractmethod
    def top_logprobs(
        self,
        logits: Tensor,
        counts: Tensor,
        tokens: Tensor,
        ids: Tensor,
        scores: Tensor,
        normalize: bool,
    ) -> None:
        """Write `counts` entries for each row: that of its token, and then the highest.

        `ids` and `scores` are contiguous [rows, MAX_LOGPROBS]. With `normalize` scores are
        logprobs, and else logits. Of equal ones the lower id is first. Past the last they are -inf.
        """

    @abstractmethod
    def commit_tokens(
        self, requests: Tensor, rows: StepRows, sampled: Tensor, token_states: Tensor
    ) -> None:
        """Advance each request's record past its sampled token, and count that token if PROCESSED.

        A draft's row is kept if the row before it was, and sampled that draft.
        """
