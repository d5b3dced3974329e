"""Admin commands on one of several ranks. Either all ranks succeed, or all report the error."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from engine.distributed.collectives import RankSyncError
from engine.distributed.expert_parallel import ParallelExperts
from engine.distributed.rank_shard import RankShard
from engine.errors import EngineError
from engine.protocol import messages as m
from engine.worker.control import WorkerControl


class _SharedError(EngineError):
    """An error that has already been sent to every rank."""


class RankControl(WorkerControl):
    """Ranks exchange errors before and after each piece of device work.

    So when one rank fails, no other enters a collective and waits there for ever.
    """

    def __init__(self, shard: RankShard, *parts: Any) -> None:
        super().__init__(*parts)
        self._shard = shard

    def execute(self, action: m.Action) -> None:
        if isinstance(action, m.LoadAdapter):
            self._check_folder(action.adapter.folder)
        self._on_all_ranks(partial(super().execute, action))
        if self._asleep:
            return
        if isinstance(action, m.Rebalance):
            self._on_experts(ParallelExperts.rebalance)
        elif isinstance(action, m.LoadWeights | m.ReceiveWeights | m.Wake):
            self._on_experts(ParallelExperts.refresh)

    def restore(self, state: m.WorkerState) -> None:
        super().restore(state)
        self._on_experts(ParallelExperts.reset_load)  # which the warm-up has counted in
        if not self._asleep:
            self._on_experts(ParallelExperts.refresh)

    def _on_experts(self, method: Callable[[ParallelExperts], None]) -> None:
        if placement := self._shard.placement:
            super()._compute(partial(placement.apply, method))

    def _compute(self, work: Callable[[], None]) -> None:
        self._exchange_errors(None)
        super()._compute(work)
        self._exchange_errors(None)

    def _capture(self) -> None:
        """Capturing runs collectives, so a rank that fails here leaves the others stuck in one."""
        try:
            super()._capture()
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise RankSyncError(f"there is not enough memory for graphs: {error}") from None

    def _try_restore(self, what: str, work: Callable[[], None]) -> None:
        super()._try_restore(what, partial(self._on_all_ranks, work))

    def _on_all_ranks(self, work: Callable[[], None]) -> None:
        try:
            work()
        except _SharedError:
            raise
        except EngineError as error:
            self._exchange_errors(str(error))
        self._exchange_errors(None)

    def _exchange_errors(self, error: str | None) -> None:
        errors = self._shard.all_gather_object(error, str | None)
        if failed := [each for each in errors if each is not None]:
            raise _SharedError(failed[0])

    def _check_folder(self, folder: str) -> None:
        found = self._shard.all_gather_object(Path(folder).is_dir(), bool)
        if any(found) and not all(found):
            raise _SharedError(f"the machine of rank {found.index(False)} has no folder {folder}")
