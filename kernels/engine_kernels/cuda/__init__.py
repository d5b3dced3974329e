"""Triton kernels for NVIDIA GPUs. Matrix products and row lookups stay with torch.

Two rules hold for every launch here.

It can be captured in a CUDA graph: its grid and arguments follow from shapes alone, and nothing
is read back from the device.

It never compiles while serving. Triton builds a new variant whenever an integer becomes 1 or a
multiple of 16, or a pointer gains or loses 16-byte alignment, so each kernel opts out of that for
all arguments that change from step to step. Only activations and pages are expected to stay
aligned, which their sizes ensure.
"""

import torch
from torch import Tensor

from engine_kernels.cuda import attention, rope_store, rowwise, sampling
from engine_kernels.cuda.tiling import Chip
from engine_kernels.ops import Batch, Sampling
from engine_kernels.reference import ReferenceOps
from engine_kernels.weights import Format


class CudaOps(ReferenceOps):
    """Launches on the calling thread's current device and stream."""

    name = "cuda"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_format: Format | None = None
    ) -> None:
        super().__init__(device, dtype, kv_format)
        self.chip = Chip.of(device)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, add)

    def silu_mul(self, x: Tensor) -> Tensor:
        return rowwise.silu_mul(x)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        return rope_store.rope_and_store(qkv, rope, kv, batch)

    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
    ) -> Tensor:
        return attention.attention(self.chip, queries, kv, batch, scale, window, softcap)

    def sample(self, logits: Tensor, how: Sampling, tokens: Tensor, logprobs: Tensor) -> None:
        sampling.sample(logits, how, tokens, logprobs)
