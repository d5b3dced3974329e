"""One block of host memory, cut into pages."""

import logging
import math
import mmap
from collections.abc import Callable

import numpy as np
import torch

from engine_kernels import system

log = logging.getLogger("kvtier")

_SLAB = 256 << 20  # pinning holds up other CUDA calls, so each piece is short
_PREFAULT_BYTES = 256 << 20  # a first write to memory can cost ten times a copy, so pay some early
_PROBE_BYTES = 8 * system.HUGEPAGE


class Arena:
    """`count` KV pages, on hugepages if the system has any. `backing` says what it got."""

    def __init__(self, count: int, page_bytes: int, slab_bytes: int = _SLAB) -> None:
        memory, self.backing = _map(count * page_bytes)
        self._pages = memory.reshape(count, page_bytes)
        self.tensor = torch.from_numpy(self._pages)
        # Slabs are pinned one by one, so no two may share a page of the system's.
        unit = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, page_bytes)
        self.slab_pages = max(1, slab_bytes // (unit * page_bytes)) * unit

    def view(self, page: int) -> memoryview:
        return self._pages[page].data

    def prefault(self) -> None:
        """Call this before serving, since it would take a core from the first requests."""
        system.populate(self.tensor.data_ptr(), min(self.tensor.nbytes, _PREFAULT_BYTES))

    def pin(self, pin_slab: Callable[[torch.Tensor], object]) -> None:
        """This may run while serving: copies work on memory that is not pinned, only slower."""
        try:
            for slab in self.tensor.split(self.slab_pages):
                pin_slab(slab)
        except RuntimeError as error:
            log.warning(
                "The host tier could not be pinned, so its copies will be slower: %s", error
            )


def _map(size: int) -> tuple[np.ndarray, str]:
    if reserved := system.map_reserved_hugepages(size):
        return np.frombuffer(reserved, np.uint8, size), "reserved hugepages"
    memory = np.frombuffer(system.map_transparent_hugepages(size), np.uint8)
    before = system.transparent_hugepage_bytes()
    memory[: _PROBE_BYTES : mmap.PAGESIZE] = 0
    got_some = system.transparent_hugepage_bytes() > before
    return memory, "transparent hugepages" if got_some else "plain pages"
