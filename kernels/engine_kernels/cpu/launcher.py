"""What every part of the CPU backend shares: threads, memory, and the list of launches."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from engine_kernels.cpu.memory import ActivationPool, Slabs
from engine_kernels.cpu.rowwise import ROWS_PER_ITEM
from engine_kernels.cpu.thread_pool import Job, KernelThreadPool, Operand, encode
from engine_kernels.ops import Ops, ceil_div
from engine_kernels.weights import Format

Launches = bytes | Callable[[], object]
"""Encoded kernel launches, or a function from `call_in_order` that runs between them."""


class Launcher(Ops):
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kv_format: Format | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__(device, dtype, kv_format)
        self.activation_dtype = torch.float32
        if self.kv_dtype == torch.bfloat16:
            self.kv_dtype = torch.float16
        self._pool = KernelThreadPool(threads or torch.get_num_threads())
        self._weights = Slabs()
        self._empty = ActivationPool().empty
        self._recording: list[Launches] | None = None
        self._job: Job | None = None
        self._called: list[Launches] = []
        """Functions that ran in a deferred block. Later launches still read their tensors."""

    @property
    def threads(self) -> int:
        return self._pool.threads

    @contextmanager
    def record(self) -> Iterator[list[Launches]]:
        """Collect the launches made in a block instead of running them."""
        outer, self._recording = self._recording, []
        try:
            yield self._recording
        finally:
            self._recording = outer

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._job = Job(self._pool)
        try:
            yield
        finally:
            self._finish_job()
            self._called.clear()

    def call_in_order(self, work: Callable[..., object], *operands: Tensor) -> None:
        self.run(partial(work, *map(_borrowed, operands)))

    def empty(self, rows: int, columns: int) -> Tensor:
        return self._empty(rows, columns)

    def run(self, *launches: Launches) -> None:
        if self._recording is not None:
            self._recording += launches
            return
        for part in launches:
            if isinstance(part, bytes):
                (self._job.add if self._job else self._pool.run)(part)
                continue
            deferring = self._finish_job()
            part()
            if deferring:
                self._job = Job(self._pool)
                self._called.append(part)

    def _finish_job(self) -> bool:
        """Returns whether there was one."""
        job, self._job = self._job, None
        if job:
            job.finish()
        return job is not None

    def _launch(self, kernel: Callable[..., None], items: int, *operands: Operand) -> None:
        self.run(encode(kernel, items, operands))

    def _for_rows(self, kernel: Callable[..., None], of: Tensor, *operands: Operand) -> None:
        rows = of.shape[0]
        self._launch(kernel, ceil_div(rows, ROWS_PER_ITEM), rows, *operands)


def merged(launches: list[Launches]) -> list[Launches]:
    """Join consecutive launches, so that the threads run them without returning to Python."""
    runs: list[tuple[type, list]] = [(kind, list(run)) for kind, run in groupby(launches, type)]
    return [part for kind, run in runs for part in ([b"".join(run)] if kind is bytes else run)]


def _borrowed(x: Tensor) -> Tensor:
    """A view of the same memory that does not keep `ActivationPool` from reusing it."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    memory = (ctypes.c_byte * (count * x.element_size())).from_address(x.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride())
