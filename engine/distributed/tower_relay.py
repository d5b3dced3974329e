"""Dealing a tower's inputs to the ranks that have one, and joining their results."""

from collections import defaultdict

from msgspec.structs import replace

from engine.config import EngineConfig
from engine.protocol.towers import TowerInput, TowerPlan, TowerResult, last_page_spans


class TowerRelay:
    """A run's rank follows from its content, so it goes to the rank that may have it cached."""

    def __init__(self, config: EngineConfig) -> None:
        self._ranks = config.devices_per_replica if config.mm_encoder_tp_mode == "data" else 1
        self._page_size = config.page_size
        self._awaited: dict[int, tuple[set[int], TowerResult]] = {}

    def deal(self, plan: TowerPlan) -> list[TowerPlan]:
        """A plan for each of the first ranks."""
        plans = [replace(plan, inputs=[]) for _ in range(self._ranks)]
        for wanted in plan.inputs:
            shares = self._shares(wanted)
            self._awaited[wanted.number] = set(shares), TowerResult(wanted.number, [])
            for rank, runs in shares.items():
                start = max(wanted.start, wanted.media.spans[runs[0]][0])
                plans[rank].inputs.append(replace(wanted, runs=runs, start=start))
        return plans

    def join(self, rank: int, part: TowerResult) -> TowerResult | None:
        """The whole result, if this was its last part."""
        ranks, whole = self._awaited[part.number]
        ranks.remove(rank)
        whole.embedded += part.embedded
        whole.error = whole.error or part.error
        return None if ranks else self._awaited.pop(part.number)[1]

    def _shares(self, wanted: TowerInput) -> dict[int, list[int]]:
        """The runs that reach into the last page stay together, since they are stored as one."""
        media, shares = wanted.media, defaultdict(list)
        last = min(last_page_spans(media, self._page_size), default=len(media.spans))
        for run in wanted.runs:
            shares[(int.from_bytes(media.digest) + min(run, last)) % self._ranks].append(run)
        return shares
