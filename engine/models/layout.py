"""What a page holds. To the scheduler and the tiers it is only bytes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Region:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class PageLayout:
    """Regions that lie end to end in every page."""

    regions: tuple[Region, ...]

    @property
    def page_bytes(self) -> int:
        return sum(region.size for region in self.regions)

    def describe(self) -> str:
        """The layout as it enters page keys, so its form must not change."""
        return ";".join(f"{r.name} {r.dtype} {'x'.join(map(str, r.shape))}" for r in self.regions)

    def views(self, pages: Tensor) -> list[Tensor]:
        """Each region of all `pages`, which are [count, page_bytes] of uint8."""
        parts = pages.split([region.size for region in self.regions], dim=1)
        return [
            part.view(region.dtype).unflatten(1, region.shape)
            for part, region in zip(parts, self.regions, strict=True)
        ]
