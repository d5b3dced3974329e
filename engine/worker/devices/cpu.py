"""The CPU as a device: streams are threads, and a graph is a recorded list of launches."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from engine.worker.devices.device import Device, Graph, Stream
from engine_kernels.cpu import CpuOps
from engine_kernels.cpu.launcher import merged
from engine_kernels.ops import Ops
from engine_kernels.system import cpu_quota, discard
from tiers.host.arena import Arena
from tiers.memory import available_memory

_memmove = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.pythonapi)
)


class CpuDevice(Device):
    default_max_sequences = 64
    default_max_tokens = 512
    warm_up_tokens = 3
    max_cached_graph_tokens = 128
    min_layered_bytes = 0  # a copy under a step takes one of its cores, and so hides nothing

    def __init__(self, ops: Ops, num_processes: int = 1) -> None:
        """`num_processes` replicas or ranks divide the machine's memory."""
        self.ops = ops
        self._num_processes = num_processes
        self._threads = torch.get_num_threads()
        self.description = f"{self._threads} CPU thread" + "s" * (self._threads != 1)
        if isinstance(ops, CpuOps):
            torch.set_num_threads(1)  # torch's idle threads spin, and would displace the kernels'

    @contextlib.contextmanager
    def all_threads(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def stream(self, name: str) -> Stream:
        thread = ThreadPoolExecutor(1, f"kvtier-{name}")
        return lambda work: thread.submit(_timed, work)

    def graph_sizes(self, limit: int) -> list[int]:
        # Padding rows cost as much as real ones, and beyond this a step dwarfs its launching.
        return [size for size in (*range(1, 17), 18, 20, 22, 24) if size <= limit]

    def capture(self, work: Callable[[], Tensor]) -> Graph:
        ops = self.ops
        if not isinstance(ops, CpuOps):
            return work
        with ops.record() as recorded:
            result = work()
        launches = merged(recorded)

        def replay() -> Tensor:
            ops.run(*launches)
            return result

        return replay

    def staging(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """torch would give up the GIL, and the step would wait for the scheduler to return it."""
        _memmove(target.data_ptr(), source.data_ptr(), target.nbytes)

    def pin(self, memory: Tensor) -> None:
        """Host memory needs no pinning on the CPU."""

    def allocate_pages(self, count: int, page_bytes: int) -> Tensor:
        return Arena(count, page_bytes).tensor

    def release(self, pages: Tensor) -> None:
        discard(pages.data_ptr(), pages.nbytes)

    def reclaim(self, pages: Tensor) -> None:
        """The system gives memory back as it is written."""

    def free_memory(self) -> int:
        return available_memory()

    def kv_cache_budget(self, profile_run: Callable[[], object]) -> int:
        return self.free_memory() // (4 * self._num_processes)

    def default_host_cache(self, available: int) -> int:
        return min(available // 16, 256 << 20)  # the same RAM does more good as device pages


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def limit_threads_to_quota(system: Path = Path("/")) -> None:
    """torch counts the machine's cores, but a container may be allowed only a few cores' time."""
    if quota := cpu_quota(system):
        torch.set_num_threads(max(1, min(torch.get_num_threads(), int(quota))))
