"""An NVIDIA GPU as a device. This is the only code outside the kernels that needs one."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.cuda import Event

from engine.worker.devices.device import Device, Graph, Stream
from engine_kernels.ops import Ops
from engine_kernels.system import populate

_PORTABLE = 1  # cudaHostRegisterPortable
_HOST_TO_DEVICE = 1  # cudaMemcpyHostToDevice
_PINNED: list[Tensor] = []  # memory must stay mapped for as long as it is registered
_HEADROOM = 256 << 20  # for the allocator's fragmentation, and kernels that load on first use
_MIN_LAYERED_BYTES = 512 << 20  # the copy must outlast launching a step without its graph


class CudaDevice(Device):
    default_max_sequences = 256
    default_max_tokens = 8192
    warm_up_tokens = sys.maxsize  # smaller steps then carve up its blocks, and allocate no more
    overlaps_drafts = True  # a wasted draft costs far less than an idle device

    def __init__(self, ops: Ops, utilization: float) -> None:
        self.ops = ops
        self.description = torch.cuda.get_device_name(ops.device)
        torch.cuda.set_device(ops.device)
        free, total = torch.cuda.mem_get_info(ops.device)
        # What other programs hold does not count against our share, but cannot be had either.
        self._keep_free = max(0, free - int(total * utilization)) + _HEADROOM
        self._graph_pool: Any = None
        self._memcpy_2d = _find_memcpy_2d()
        self.min_layered_bytes = _MIN_LAYERED_BYTES if self._memcpy_2d else 0

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        with super().span(name), torch.cuda.nvtx.range(name):
            yield

    def stream(self, name: str) -> Stream:
        """One thread launches, and another waits, so a launch never waits for the work before."""
        stream = torch.cuda.Stream(self.ops.device)
        stream.wait_stream(torch.cuda.default_stream(self.ops.device))  # where weights are loaded
        launcher = ThreadPoolExecutor(1, f"kvtier-{name}", torch.cuda.set_stream, (stream,))
        waiter = ThreadPoolExecutor(1, f"kvtier-{name}-waiter", torch.cuda.set_stream, (stream,))

        def launch(work: Callable[[], object]) -> tuple[Event, Event]:
            # A blocking event lets the waiter sleep rather than spin.
            start, end = Event(enable_timing=True), Event(enable_timing=True, blocking=True)
            start.record(stream)
            work()
            end.record(stream)
            return start, end

        def finish(launched: Future[tuple[Event, Event]]) -> float:
            start, end = launched.result()
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return lambda work: waiter.submit(finish, launcher.submit(launch, work))

    def record_event(self) -> Callable[[], object]:
        event = Event(blocking=True)
        event.record(torch.cuda.current_stream(self.ops.device))
        return event.synchronize

    def graph_sizes(self, limit: int) -> list[int]:
        limit = min(limit, 512)
        sizes = (1, 2, 4, *range(8, 128, 8), *range(128, 512, 16))
        return [*(size for size in sizes if size < limit), limit]

    def mixed_graph_sizes(self, limit: int) -> list[tuple[int, int]]:
        """Beyond these, the device takes longer over a step than the host takes to launch it."""
        decodes = [*(size for size in (0, 16, 64, 128) if size < limit), min(limit, 256)]
        return list(product(decodes, (16, 64, 128, 256)))

    def capture(self, work: Callable[[], Tensor]) -> Graph:
        work()  # kernels are compiled, and cuBLAS takes its workspace, outside the capture
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_pool, torch.cuda.current_stream(), "thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def reset_graph_pool(self) -> None:
        self._graph_pool = None  # a pool cannot be used again once its graphs are gone
        gc.collect()  # and no old graph may be destroyed during a capture

    def staging(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, pin_memory=True)

    def copy_rows(self, target: Tensor, source: Tensor) -> None:
        """torch would first gather the rows on the host, in memory that is not pinned."""
        assert self._memcpy_2d
        (rows, width), stream = source.shape, torch.cuda.current_stream(self.ops.device)
        places = target.data_ptr(), target.stride(0), source.data_ptr(), source.stride(0)
        status = self._memcpy_2d(*places, width, rows, _HOST_TO_DEVICE, stream.cuda_stream)
        torch.cuda.check_error(status)

    def pin(self, memory: Tensor) -> None:
        """Call this on a spare thread, since a failure stays as that thread's last CUDA error."""
        address, size = memory.data_ptr(), memory.nbytes
        # Faulting the memory in first shortens the driver call, which holds up other threads.
        populate(address, size)
        with torch.cuda.device(self.ops.device):
            runtime: Any = torch.cuda.cudart()
            torch.cuda.check_error(int(runtime.cudaHostRegister(address, size, _PORTABLE)))
        _PINNED.append(memory)

    def allocate_pages(self, count: int, page_bytes: int) -> Tensor:
        return torch.empty((count, page_bytes), dtype=torch.uint8, device=self.ops.device)

    def release(self, pages: Tensor) -> None:
        pages.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def reclaim(self, pages: Tensor) -> None:
        pages.untyped_storage().resize_(pages.nbytes)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.ops.device)[0]

    def gpu_memory_share(self) -> float:
        _, total = torch.cuda.mem_get_info(self.ops.device)
        return torch.cuda.memory_reserved(self.ops.device) / total

    def kv_cache_budget(self, profile_run: Callable[[], object]) -> int:
        gc.collect()  # an earlier engine's graphs must not be destroyed during a capture
        torch.cuda.empty_cache()
        # torch keeps what it has once allocated, so what is free now was free at the peak.
        profiled = profile_run()
        free = self.free_memory()
        del profiled
        self.reset_graph_pool()
        torch.cuda.empty_cache()
        return free - self._keep_free

    def default_host_cache(self, available: int) -> int:
        return available // 3


def _find_memcpy_2d() -> Callable[..., int] | None:
    """From the CUDA runtime that torch has loaded, unless torch was linked statically."""
    major = str(torch.version.cuda).partition(".")[0]
    try:
        function = ctypes.CDLL(f"libcudart.so.{major}", os.RTLD_NOLOAD).cudaMemcpy2DAsync
    except OSError:
        return None
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    function.argtypes = pointer, size, pointer, size, size, size, ctypes.c_int, pointer
    return function
