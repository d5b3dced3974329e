"""The interface that hides the differences between a CPU and a GPU, apart from kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from engine_kernels.ops import Ops

Stream = Callable[[Callable[[], object]], Future[float]]
"""Queues work behind earlier work. Once the device has done it, the future gives its seconds."""

Graph = Callable[[], Tensor]
"""Replays captured work on the current contents of its input buffers."""


class Device(ABC):
    ops: Ops
    description: str
    default_max_sequences: int
    default_max_tokens: int
    warm_up_tokens: int
    """The largest step worth running before the first request."""
    max_cached_graph_tokens = 0
    """The largest non-decode step to capture while serving, once its shape repeats.

    Ranks see different shapes, so it must be 0 where capturing runs their collectives, as on CUDA.
    """

    overlaps_drafts = False
    """Whether to draft ahead of the step in flight, where a proposer can, and not wait for it."""

    min_layered_bytes = 0
    """The smallest hit worth loading layer by layer under a step. With 0, none is."""
    min_copy_bytes = 1 << 20
    """The smallest copy that takes longer to run than to launch."""

    def span(self, name: str) -> AbstractContextManager[object]:
        """Label a block's work in the profiler's trace, if one is being taken."""
        return record_function(name) if torch.autograd._profiler_enabled() else nullcontext()

    def all_threads(self) -> AbstractContextManager[object]:
        """Let torch use all threads inside the block, for heavy work such as a vision tower."""
        return nullcontext()

    @abstractmethod
    def stream(self, name: str) -> Stream:
        """A new stream, which runs concurrently with the others."""

    def record_event(self) -> Callable[[], object]:
        """Call this through `call_in_order`. Its result blocks until the work so far is done."""
        return lambda: None

    @abstractmethod
    def graph_sizes(self, limit: int) -> list[int]:
        """The batch sizes worth capturing, in rising order."""

    def mixed_graph_sizes(self, limit: int) -> list[tuple[int, int]]:
        """The steps worth capturing that have prefills: each its decodes and its other tokens."""
        return []

    @abstractmethod
    def capture(self, work: Callable[[], Tensor]) -> Graph:
        """Call this on the stream that will replay. A result lasts until any graph replays.

        Graphs share memory, so they must all be dropped together.
        """

    def reset_graph_pool(self) -> None:  # noqa: B027
        """Call this once all graphs have been dropped."""

    @abstractmethod
    def staging(self, count: int) -> Tensor:
        """int32 zeros in host memory that can be copied to or from without waiting."""

    def upload(self, values: np.ndarray) -> Tensor:
        """Copy int32 or float32 values to the device, without waiting for it."""
        source = torch.from_numpy(values)
        staging = self.staging(len(values)).view(source.dtype).copy_(source)
        return staging.to(self.ops.device, non_blocking=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy to or from `staging`, between contiguous tensors of one size and type."""
        target.copy_(source, non_blocking=True)

    def copy_rows(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy of [rows, bytes] from host memory. Rows may have gaps between them."""
        target.copy_(source)

    @abstractmethod
    def pin(self, memory: Tensor) -> None:
        """Prepare host memory for fast copies. Raises RuntimeError if it cannot."""

    @abstractmethod
    def allocate_pages(self, count: int, page_bytes: int) -> Tensor:
        """Uninitialized [count, page_bytes] of uint8."""

    @abstractmethod
    def release(self, pages: Tensor) -> None:
        """Free the pages' memory, and the allocator's cache."""

    @abstractmethod
    def reclaim(self, pages: Tensor) -> None:
        """Allocate released pages again, possibly at another address."""

    @abstractmethod
    def free_memory(self) -> int: ...

    def gpu_memory_share(self) -> float:
        """How much of the GPU's memory this process holds."""
        return 0.0

    @abstractmethod
    def kv_cache_budget(self, profile_run: Callable[[], object]) -> int:
        """Bytes for KV pages. `profile_run` runs the largest step, and returns what it holds."""

    @abstractmethod
    def default_host_cache(self, available: int) -> int:
        """Bytes for the host tier, out of those `available`."""
