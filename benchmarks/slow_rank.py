"""A rank whose collectives each take longer, by the seconds in a file that its parent changes."""

import os
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from engine.distributed.collectives import ProcessGroup

DELAY_FILE = "KVTIER_BENCHMARK_DELAY"


def shared_delay() -> np.ndarray:
    return np.memmap(Path(os.environ[DELAY_FILE]), np.float64, "r+", shape=1)


def delayed_call(slept: list[float]) -> Callable[..., None]:
    """A stand-in for `ProcessGroup._call`, which notes each of its delays."""
    call, delay = ProcessGroup._call, shared_delay()

    def delayed(group: ProcessGroup, *arguments: Any) -> None:
        if seconds := float(delay[0]):
            time.sleep(seconds)
        slept.append(seconds)
        call(group, *arguments)

    return delayed


if __name__ == "__main__":
    ProcessGroup._call = delayed_call([])  # type: ignore[method-assign]
    runpy.run_module("engine.core.ranks.main", run_name="__main__")
