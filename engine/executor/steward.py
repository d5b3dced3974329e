"""Carrying out commands: adapters come and go, weights change, and the device sleeps."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from engine import messages as m
from engine.errors import EngineError
from engine.executor.resident import Resident
from engine.executor.speculation.drafter import Drafter
from engine.models.broadcast import receive
from engine.models.checkpoint import Safetensors
from engine.models.updates import LiveWeights
from engine.recipe import Adapter

log = logging.getLogger("kvtier")


class Steward:
    """Its calls block, and no step may be in flight."""

    def __init__(self, resident: Resident, weights: LiveWeights, drafter: Drafter | None) -> None:
        self._resident, self._weights, self._drafter = resident, weights, drafter
        self._sources: list[Path] | None = None
        """The files of updates that are still needed, oldest first. None before any update."""
        self._asleep = False
        self.place = 0, 1
        """Its index among its replica's devices, and their number. Each receives a broadcast."""
        self._rebase_tower()

    @property
    def weights(self) -> str:
        """The digest of those that can be served now, if any can."""
        return "" if self._asleep else self._weights.digest

    @property
    def root(self) -> bytes:
        return self._weights.root

    def holdings(self) -> m.Holdings:
        digest = None if self._sources is None else self._weights.digest
        sources = [str(path) for path in self._sources or ()]
        return m.Holdings(dict(self._resident.bank.adapters), digest, sources, self._asleep)

    def obey(self, order: m.Order) -> None:
        try:
            self._obey(order)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise EngineError(f"there is not enough memory: {error}".partition("\n")[0]) from None

    def restore(self, holdings: m.Holdings) -> None:
        """After a restart. What cannot be had again as it was is left out, never replaced."""
        for adapter in holdings.adapters.values():
            self._attempt("An adapter", self.obey, m.LoadAdapter(adapter))
        if holdings.weights is not None:
            self._sources = []
            if holdings.sources:
                self._attempt("An update", self._load, *map(Path, holdings.sources))
            if self._weights.digest != holdings.weights:
                log.error(
                    "The latest weights are in no file. Nothing is served until they are sent."
                )
                self._weights.disown()
        if holdings.asleep:
            self.obey(m.Sleep())

    def _obey(self, order: m.Order) -> None:
        match order:
            case m.LoadAdapter(adapter):
                self._load_adapter(adapter)
            case m.UnloadAdapter(number):
                self._resident.bank.unload(number)
            case m.LoadWeights(source):
                self._load(Path(source))
            case m.ReceiveWeights(broadcast, (replica, replicas)):
                rank, ranks = self.place
                place = replica * ranks + rank, replicas * ranks
                self._update(receive(broadcast, *place, self._resident.device.ops.device), {})
            case m.Sleep() if not self._asleep:
                self._sleep()
            case m.Wake() if self._asleep:
                self._wake()

    def _load_adapter(self, adapter: Adapter) -> None:
        moved: list[bool] = []
        self._compute(lambda: moved.append(self._resident.bank.load(adapter)))
        if moved[0] and not self._asleep:
            self._capture()

    def _load(self, *sources: Path) -> None:
        checkpoint = Safetensors(*sources)
        self._update(checkpoint.mapped(), checkpoint.files)

    def _update(self, tensors: Mapping[str, torch.Tensor], files: Mapping[str, Path]) -> None:
        before = self._weights.digest
        try:
            self._compute(lambda: self._weights.update(tensors, files))
            sources = [path for path in self._sources or () if path not in files.values()]
            self._sources = [*sources, *dict.fromkeys(files.values())]
        finally:  # one that fails half way has changed the weights too
            if self._weights.digest != before or self._sources is not None:
                needed = self._weights.files
                self._sources = [path for path in self._sources or () if path in needed]
            self._rebase_tower()

    def _rebase_tower(self) -> None:
        if self._resident.tower:
            self._resident.tower.rebase(self.root)

    def _sleep(self) -> None:
        self._asleep = True
        if self._drafter:
            self._drafter.sleep()
        self._compute(self._resident.release)

    def _wake(self) -> None:
        self._compute(self._resident.reclaim)
        self._capture()
        if self._drafter:
            self._drafter.wake()
        self._asleep = False

    def _capture(self) -> None:
        self._resident.capture()

    def _compute(self, work: Callable[[], None]) -> None:
        self._resident.runner.compute(work).result()

    def _attempt(self, what: str, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except EngineError as error:
            log.error("%s could not be loaded again: %s", what, error)
