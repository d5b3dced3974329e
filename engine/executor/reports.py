"""What a request may ask to see of a step beside its token: a pooled state, or its experts."""

import numpy as np
import torch
from torch import Tensor

from engine.executor.device import Device
from engine.executor.edits import upload
from engine.messages import Chunk, Extra
from engine.models.layout import ROUTES
from engine.models.model import Regions


def is_reported(chunk: Chunk) -> bool:
    return chunk.recipe.pooled or chunk.recipe.routed_experts


class Reports:
    def __init__(self) -> None:
        self._parts: dict[int, dict[str, Tensor]] = {}

    def collect(
        self, chunks: list[Chunk], pooled: Tensor, regions: Regions, device: Device
    ) -> None:
        """`chunks` are those that sample, and `pooled` has a row for each."""
        for row, chunk in enumerate(chunks):
            if not is_reported(chunk):
                continue
            parts = {"pooled": pooled[row]} if chunk.recipe.pooled else {}
            if chunk.recipe.routed_experts:
                parts["routed_experts"] = _routes(chunk, regions, device)
            self._parts[row] = {
                name: part.to("cpu", non_blocking=True, copy=True) for name, part in parts.items()
            }

    def read(self) -> dict[int, Extra]:
        """Only once the step has ended."""
        return {
            row: Extra(**{name: part.tolist() for name, part in parts.items()})
            for row, parts in self._parts.items()
        }


def _routes(chunk: Chunk, regions: Regions, device: Device) -> Tensor:
    """[tokens, layers, experts], of the whole prompt at first and then of each new token."""
    layers = [region for name, region in regions.items() if name.startswith(ROUTES)]
    end = chunk.start + len(chunk.tokens)
    index, offsets = np.divmod(np.arange(0 if chunk.opens else end - 1, end), layers[0].shape[1])
    slots = [
        upload(device, part.astype(np.int32)) for part in (np.take(chunk.pages, index), offsets)
    ]
    return torch.stack([layer[slots[0], slots[1]] for layer in layers], dim=1)
