"""Broadcasting the scheduler's messages to the ranks, and merging their replies."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec.structs import replace

from engine.config import EngineConfig
from engine.distributed import merging
from engine.distributed.messages import ForExecutor, ForTiers, RankReply, ToRank
from engine.distributed.tower_relay import TowerRelay
from engine.ipc.mailbox import Address
from engine.protocol import messages as m
from engine.protocol.chunk import Chunk
from engine.worker.inputs_embeds import has_inputs_embeds

INTERNAL_ID = -2  # the request id of commands that do not come from the frontend


class ReplyCollector:
    """Holds replies until every rank has given one under the same key."""

    def __init__(self, ranks: range) -> None:
        self._ranks = ranks
        self._waiting: dict[Hashable, dict[int, deque[Any]]] = {}

    def add(self, key: Hashable, rank: int, reply: object) -> list[Any]:
        """Return every rank's reply if this was the last one missing, or else an empty list."""
        by_rank = self._waiting.setdefault(key, {each: deque() for each in self._ranks})
        by_rank[rank].append(reply)
        queues = by_rank.values()
        replies = [queue.popleft() for queue in queues] if all(queues) else []
        if not any(queues):
            del self._waiting[key]
        return replies


class Relay:
    """Synchronous, with no I/O. `machines` has each rank's host name."""

    def __init__(
        self,
        config: EngineConfig,
        ranks: Sequence[Address[ToRank]],
        machines: Sequence[str],
        scheduler: Address[Any],
        frontend: Address[Any],
    ) -> None:
        self._ranks, self._machines = ranks, machines
        self._scheduler, self._frontend = scheduler, frontend
        self._samplers = range(len(ranks))[-config.tp :]
        self._replies = ReplyCollector(range(len(ranks)))
        self._tower = TowerRelay(config)
        self._awaiting_ready: dict[int, list[m.RequestReady]] = {}
        self._missing_pages: dict[int, dict[int, int]] = {}
        self._held_for_peers: Counter[tuple[Hashable, ...]] = Counter()
        self._steps, self._interval = 0, config.eplb.step_interval if config.eplb else 0

    def to_executor(self, message: m.ToExecutor) -> None:
        match message:
            case m.StepPlan():
                self._send_plan(message)
            case m.TowerPlan():
                for rank, plan in enumerate(self._tower.deal(message)):
                    self._send(ForExecutor(plan), [rank])
            case m.AddRequest(submit):
                if submit.core_request.needs_mask:
                    self._awaiting_ready[submit.request_id] = []
                self._send(ForExecutor(message), self._samplers)
            case m.Finished(request_ids):
                for request_id in request_ids:
                    self._awaiting_ready.pop(request_id, None)
                self._send(ForExecutor(message))
            case m.Profile():
                self._send(ForExecutor(message), [0])
            case _:
                self._send(ForExecutor(message))

    def to_tiers(self, message: m.ToTiers) -> None:
        if isinstance(message, m.HeldForPeer):
            number, rank = divmod(message.number, len(self._ranks))
            self._held_for_peers[rank, *message.pages] += 1
            return self._send(ForTiers(m.HeldForPeer(number, message.pages)), [rank])
        if isinstance(message, m.Fetch):
            self._missing_pages[message.request_id] = {}
        return self._send(ForTiers(message))

    def on_message(self, rank: int, reply: RankReply) -> None:
        match reply:
            case m.RequestReady(request_id) if request_id in self._awaiting_ready:
                (readies := self._awaiting_ready[request_id]).append(reply)
                if len(readies) == len(self._samplers):
                    del self._awaiting_ready[request_id]
                    self._scheduler.send(next((each for each in readies if each.error), reply))
            case m.RequestReady():
                pass  # the request has already finished
            case m.TowerResult():
                if whole := self._tower.join(rank, reply):
                    self._scheduler.send(whole)
            case m.TowerProgress():
                self._scheduler.send(reply)
            case m.Stored(pages) if self._held_for_peers[rank, *pages]:
                self._held_for_peers -= Counter([(rank, *pages)])
                self._scheduler.send(reply)
            case m.HoldForPeer(number, keys):
                self._scheduler.send(m.HoldForPeer(number * len(self._ranks) + rank, keys))
            case m.PagesMissing(request_id, count):
                self._on_pages_missing(request_id, rank, count)
            case m.Profile():
                self._frontend.send(reply)
            case _:
                if isinstance(reply, m.Fetched):
                    self._on_pages_missing(reply.request_id, rank, 0)
                if replies := self._replies.add(reply_key(reply), rank, reply):
                    self._merge_and_send(replies)

    def _merge_and_send(self, replies: list[Any]) -> None:
        match first := replies[0]:
            case m.StepResult():
                self._scheduler.send(merging.step_result(replies, len(self._samplers)))
            case m.Fetched():
                self._scheduler.send(merging.fetched(replies))
            case m.Stored():
                self._scheduler.send(first)
            case m.WeightsChanged():
                alike = all(reply == first for reply in replies)
                self._scheduler.send(first if alike else m.WeightsChanged(first.root, ""))
            case m.GetStats(request_id):
                parts = [reply.stats for reply in replies]
                self._frontend.send(m.GetStats(request_id, merging.stats(parts, self._machines)))
            case m.ClearCache(request_id):
                self._frontend.send(m.ClearCache(request_id, failed=any(r.failed for r in replies)))
            case m.Command(request_id):
                command = merging.command(replies)
                if request_id != INTERNAL_ID:
                    self._frontend.send(command)

    def _send_plan(self, plan: m.StepPlan) -> None:
        """A rebalancing goes before a step, so that no rank is closed in the middle of one."""
        if self._interval and self._steps and self._steps % self._interval == 0:
            self._send(ForExecutor(m.Command(INTERNAL_ID, m.Rebalance())))
        self._send(ForExecutor(stripped(plan)))
        self._steps += 1

    def _on_pages_missing(self, request_id: int, rank: int, pages: int) -> None:
        """The frontend answers once, so it is asked only when every rank has searched its tiers."""
        if (by_rank := self._missing_pages.get(request_id)) is not None:
            by_rank[rank] = pages
            if len(by_rank) == len(self._ranks):
                del self._missing_pages[request_id]
                if most := max(by_rank.values()):
                    self._frontend.send(m.PagesMissing(request_id, most))

    def _send(self, message: ToRank, ranks: Sequence[int] | None = None) -> None:
        for rank in range(len(self._ranks)) if ranks is None else ranks:
            self._ranks[rank].send(message)


def reply_key(reply: RankReply) -> Hashable:
    if isinstance(reply, m.Stored):
        return tuple(reply.pages)
    return type(reply), getattr(reply, "request_id", None)


def stripped(plan: m.StepPlan) -> m.StepPlan:
    """Drop large fields that the step does not read, or they would be sent for every chunk."""
    return replace(plan, chunks=list(map(_strip, plan.chunks)))


def _strip(chunk: Chunk) -> Chunk:
    core_request = chunk.core_request
    if core_request.logits_params:
        params = replace(core_request.logits_params, vocabulary=None)
        core_request = replace(core_request, logits_params=params)
    if core_request.media:
        media = [
            item if has_inputs_embeds(chunk) and not item.needs_tower else replace(item, data=b"")
            for item in core_request.media
        ]
        core_request = replace(core_request, media=media)
    return replace(chunk, core_request=core_request)
