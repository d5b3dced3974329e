"""Collectives that run beside the kernels: on a second CUDA stream, or on the CPU in a thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from engine_kernels.ops import Ops

Wait = Callable[[], object]
"""Holds back later work until a transfer has ended."""


class TransferStream:
    """Runs work in the order in which it is started, each after all the kernels before it."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._stream = torch.cuda.Stream(ops.device) if ops.device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "kvtier-collectives")

    def start(self, work: Callable[..., object], *operands: Tensor) -> Wait:
        """As `Ops.call_in_order`, but it does not wait. Keep the result until it has been called.

        Both the start and the wait may be deferred or captured.
        """
        started: list[Wait] = []

        def wait() -> tuple[Tensor, ...]:
            self._ops.call_in_order(lambda: started.pop()())
            return operands  # which are therefore not reused while they travel

        self._ops.call_in_order(
            lambda *xs: started.append(self.start_now(partial(work, *xs))), *operands
        )
        return wait

    def finish_launching(self) -> None:
        """Run any kernels that have been deferred, so that plain torch may read their results."""
        self._ops.call_in_order(lambda: None)

    def start_now(self, work: Callable[[], object]) -> Wait:
        """For a step that is not captured, after `finish_launching`."""
        if self._stream is None:
            return self._thread.submit(work).result
        compute = torch.cuda.current_stream()
        self._stream.wait_stream(compute)
        with torch.cuda.stream(self._stream):
            work()
        return partial(compute.wait_event, self._stream.record_event())
