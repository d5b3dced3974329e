"""The hook before each layer, for a step that computes pages for another replica."""

import asyncio
import string
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from engine.models.layout import PageLayout
from engine.models.model import Model, Regions
from engine.protocol.messages import StepPlan
from engine.worker.cache_layout import CacheLayout
from engine.worker.devices.device import Device
from tiers.host.layered import Layering
from tiers.peer.departures import Departure, Departures


@dataclass
class DepartingStep:
    departure: Departure
    stages: list[int]
    """The offsets in a page that are still to be reported, in rising order."""
    loop: asyncio.AbstractEventLoop


class DepartingPages:
    """Reports to `departures` as a step's layers end."""

    def __init__(self, device: Device, model: Model, layout: CacheLayout) -> None:
        self.departures = Departures()
        self._device, self._starts = device, _layer_starts(layout.whole)
        self._is_possible = model.reads_regions_in_turn
        ends = [*sorted(set(self._starts.values()) - {0}), layout.host_page_bytes]
        self._layering = Layering(ends, device.copy_rows, 0, device.min_copy_bytes)
        self._waiter = ThreadPoolExecutor(1, "kvtier-layers")

    def begin(self, plan: StepPlan) -> DepartingStep | None:
        """None if the step has too little for a peer to be worth running without its graph."""
        pages = {key: page for chunk in plan.chunks for key, page in chunk.pages_for_peer}
        if not (pages and self._is_possible):
            return None
        if not (stages := self._layering.stages(len(pages), 1)[:-1]):
            return None
        return DepartingStep(self.departures.begin(pages), stages, asyncio.get_running_loop())

    def watch(self, regions: Regions, step: DepartingStep | None) -> Regions:
        """Launch the forward pass on the regions that this gives."""
        return _WatchedRegions(regions, partial(self._before, step)) if step else regions

    async def end(self, step: DepartingStep | None) -> None:
        """Wait for any copy of its pages that is under way."""
        if step:
            await self.departures.end(step.departure)

    def _before(self, step: DepartingStep, region: str) -> None:
        """Once a layer asks for its region, all the work of the earlier layers is launched."""
        offset = self._starts.get(region, 0)
        if step.stages and offset >= step.stages[0]:
            step.stages = [stage for stage in step.stages if stage > offset]
            self._device.ops.call_in_order(partial(self._report, step, offset))

    def _report(self, step: DepartingStep, offset: int) -> None:
        wait = self._device.record_event()

        def report() -> None:
            wait()
            step.loop.call_soon_threadsafe(self.departures.advance, step.departure, offset)

        self._waiter.submit(report)


class _WatchedRegions(Mapping[str, Tensor]):
    def __init__(self, regions: Regions, on_lookup: Callable[[str], None]) -> None:
        self._regions, self._on_lookup = regions, on_lookup

    def __getitem__(self, name: str) -> Tensor:
        self._on_lookup(name)
        return self._regions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._regions)

    def __len__(self) -> int:
        return len(self._regions)


def _layer_starts(layout: PageLayout) -> dict[str, int]:
    """For each region, the offset of its layer's first. A name ends with its layer's number."""
    starts, by_layer, offset = {}, dict[str, int](), 0
    for region in layout.regions:
        layer = region.name.removeprefix(region.name.rstrip(string.digits))
        starts[region.name] = by_layer.setdefault(layer, offset)
        offset += region.size
    return starts
