"""How a model's cache lies in device pages: whole, split by window, or beside recurrent state."""

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from engine.errors import EngineError
from engine.models.layout import PageLayout, Region
from engine.models.model import Model
from engine.models.shard import Shard
from engine.protocol.model_info import StateSpec, WindowSpec
from engine_kernels.constants import WINDOW_ALIGNMENT
from engine_kernels.ops import ceil_div
from tiers.host.transfers import Piece

_MAX_PADDING = 1.25
"""Pages are split by window only if short requests then need at most this much more memory."""

_MAX_WINDOW_TABLES = 8
_MAX_SNAPSHOT_PAGES = 1024
_ROLLING_INTERVAL = 32  # tokens
_ALIGNMENT = 256  # bytes


class CacheLayout(NamedTuple):
    """Every rank has the same `group`, since they share the scheduler's page numbers."""

    whole: PageLayout
    """A page as the lower tiers have it."""
    tables: tuple[PageLayout, ...]
    """For each page table, the regions in its device pages. Full attention's is first."""
    device_page_bytes: int
    state: PageLayout = PageLayout(())
    group: WindowSpec | StateSpec | None = None

    @classmethod
    def unsplit(cls, whole: PageLayout) -> "CacheLayout":
        return cls(whole, (whole,), whole.page_bytes)

    @property
    def host_page_bytes(self) -> int:
        return self.whole.page_bytes if len(self.tables) > 1 else self.device_page_bytes

    @property
    def snapshot_pages(self) -> int:
        return self.group.snapshot_pages if isinstance(self.group, StateSpec) else 0

    def views(self, pages: Tensor) -> dict[str, Tensor]:
        """In the order of `whole`."""
        views = {name: view for table in self.tables for name, view in table.views(pages).items()}
        return {region.name: views[region.name] for region in self.whole.regions}

    def pieces(self) -> list[Piece]:
        """How a whole page's bytes are dealt to device pages. Empty if they are not split."""
        on_host, pieces = _offsets(self.whole), list[Piece]()
        for table, layout in enumerate(self.tables if len(self.tables) > 1 else ()):
            for region, offset in _offsets(layout).items():
                last = pieces[-1] if pieces and offset else None
                if last and last.host_offset + last.size == on_host[region]:
                    pieces[-1] = last._replace(size=last.size + region.size)
                else:
                    pieces.append(Piece(table, offset, on_host[region], region.size))
        return pieces


def choose_layout(
    model: Model, shard: Shard, page_size: int, max_model_len: int, image_span: int = 0
) -> CacheLayout:
    """Every rank must call this."""
    if image_span and shard.context.ranks > 1:
        raise EngineError("cp cannot serve images that attend both ways: set language_model_only")
    whole, state = model.layout(page_size), model.state_layout()
    sizes = shard.all_gather_object((whole.page_bytes, state.page_bytes), tuple[int, int])
    kv_bytes, state_bytes = map(sum, zip(*sizes, strict=True))
    if not state_bytes:
        split = _split_by_window(whole, shard, max_model_len, image_span)
        return split or CacheLayout.unsplit(whole)
    # A pipeline stage may have more than its share of state. Its pages are then padded.
    count = min(ceil_div(state_bytes, kv_bytes), _MAX_SNAPSHOT_PAGES)
    size = _aligned(max(whole.page_bytes, ceil_div(state.page_bytes, count)))
    described = "|".join(shard.all_gather_object(state.describe(), str))
    spec = StateSpec(described, count, max(_ROLLING_INTERVAL, page_size))
    return CacheLayout(whole, (whole,), size, state, spec)


def _split_by_window(
    whole: PageLayout, shard: Shard, max_model_len: int, image_span: int
) -> CacheLayout | None:
    """Deal the window layers to pages of the size that the others need, so one pool serves all."""
    windowed = [region for region in whole.regions if 0 < 2 * region.window <= max_model_len]
    if len(windowed) == len(whole.regions):  # the first table must hold something
        windowed = windowed[ceil_div(len(windowed), _MAX_WINDOW_TABLES) :]
    full = PageLayout(tuple(region for region in whole.regions if region not in windowed))
    own = full.page_bytes, whole.page_bytes, max((region.window for region in windowed), default=0)
    full_bytes, whole_bytes, windows = zip(
        *shard.all_gather_object(own, tuple[int, int, int]), strict=True
    )
    if not max(windows):
        return None
    count = min(max(1, round(sum(whole_bytes) / sum(full_bytes)) - 1), _MAX_WINDOW_TABLES)
    each = ceil_div(len(windowed), count)
    tables = full, *(PageLayout(tuple(windowed[n * each : (n + 1) * each])) for n in range(count))
    size = _aligned(max(sum(region.size for region in table.regions) for table in tables))
    if (1 + count) * sum(shard.all_gather_object(size, int)) > _MAX_PADDING * sum(whole_bytes):
        return None
    spec = WindowSpec(max(windows), count, WINDOW_ALIGNMENT * shard.context.ranks, image_span)
    return CacheLayout(whole, tables, size, group=spec)


def _offsets(layout: PageLayout) -> dict[Region, int]:
    starts = accumulate((region.size for region in layout.regions), initial=0)
    return dict(zip(layout.regions, starts, strict=False))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
