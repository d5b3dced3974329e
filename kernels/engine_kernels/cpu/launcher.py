"""What every part of the CPU backend shares: threads, memory, and the list of launches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engine_kernels.cpu.memory import ActivationPool, Slabs
from engine_kernels.cpu.rowwise import ROWS_PER_ITEM
from engine_kernels.cpu.team import Operand, Team, encode
from engine_kernels.ops import Ops
from engine_kernels.weights import Format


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
        self._team = Team(threads or torch.get_num_threads())
        self._weights = Slabs()
        self._empty = ActivationPool().empty
        self._recording: list[bytes] | None = None

    @contextmanager
    def record(self) -> Iterator[list[bytes]]:
        """Collect the launches made in a block instead of running them."""
        outer, self._recording = self._recording, []
        try:
            yield self._recording
        finally:
            self._recording = outer

    @contextmanager
    def deferred(self) -> Iterator[None]:
        with self.record() as launches:
            yield
        self.run(b"".join(launches))

    def run(self, launches: bytes) -> None:
        if self._recording is None:
            self._team.run(launches)
        else:
            self._recording.append(launches)

    def _launch(self, kernel: Callable[..., None], items: int, *operands: Operand) -> None:
        self.run(encode(kernel, items, operands))

    def _for_rows(self, kernel: Callable[..., None], of: Tensor, *operands: Operand) -> None:
        rows = of.shape[0]
        self._launch(kernel, ceil_div(rows, ROWS_PER_ITEM), rows, *operands)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
