"""Data-parallel attention in the core: each rank has a scheduler, and all ranks step together."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from engine.config import EngineConfig
from engine.distributed import merging
from engine.distributed.balancer import Balancer
from engine.distributed.messages import CutSteps, ForExecutor, ForTiers, RankReply, ToRank
from engine.distributed.relay import INTERNAL_ID, ReplyCollector, reply_key, stripped
from engine.ipc.mailbox import Address, Handler, Mailbox
from engine.protocol import messages as m


class SchedulerLinks(NamedTuple):
    """What one scheduler reads from and sends to."""

    inbox: Mailbox[m.ToScheduler]
    frontend: Address[Any]
    executor: Address[m.ToExecutor]
    tier_actor: Address[m.ToTiers]


class Lockstep:
    """A step has the next plan of each scheduler that has one. It never waits for the others'.

    Results are held until every rank has given one. All schedulers then plan in the same turn of
    the event loop, so that their next plans share a step too.
    """

    def __init__(
        self,
        config: EngineConfig,
        ranks: Sequence[Address[ToRank]],
        machines: Sequence[str],
        balancer: Balancer,
        frontend: Address[Any],
    ) -> None:
        self._config, self._ranks, self._machines = config, ranks, machines
        self._balancer, self._frontend = balancer, frontend
        self._eplb_interval = config.eplb.step_interval if config.eplb else 0
        self.schedulers = [
            SchedulerLinks(
                Mailbox(),
                Handler(self._to_frontend),
                Handler(partial(self._to_executor, rank)),
                Handler(partial(self._to_tiers, rank)),
            )
            for rank in range(len(ranks))
        ]
        self._queues = [deque[m.StepPlan | m.Command]() for _ in ranks]
        self._in_flight = deque[list[m.StepPlan | None]]()
        self._replies = ReplyCollector(range(len(ranks)))
        self._commands = deque[m.Command]()  # one at a time, or schedulers might reorder them
        self._num_steps, self._busy_seconds, self._num_closed = 0, 0.0, 0
        self._in_halves = config.enable_microbatch

    async def run(self, inbox: Mailbox[m.ToScheduler]) -> None:
        """Deal the frontend's messages to the schedulers, until it has gone."""
        while True:
            for message in await inbox.receive():
                match message:
                    case m.Submit():
                        self.schedulers[self._balancer.assign(message)].inbox.send(message)
                    case m.Profile():
                        self.schedulers[0].inbox.send(message)
                    case m.Command():
                        self._commands.append(message)
                        if len(self._commands) == 1:
                            self._to_schedulers(message)
                    case _:
                        self._to_schedulers(message)
                if isinstance(message, m.Closed):
                    return

    def on_message(self, rank: int, reply: RankReply) -> None:
        if isinstance(reply, m.Profile):
            self._frontend.send(reply)
        elif not isinstance(reply, m.StepResult | m.GetStats | m.ClearCache | m.Command):
            self.schedulers[rank].inbox.send(reply)  # type: ignore[arg-type]
        elif replies := self._replies.add(reply_key(reply), rank, reply):
            self._on_replies(replies)

    def _on_replies(self, replies: list[Any]) -> None:
        match replies[0]:
            case m.StepResult():
                self._busy_seconds += max(result.seconds for result in replies)
                plans = self._in_flight.popleft()
                for links, plan, result in zip(self.schedulers, plans, replies, strict=True):
                    if plan:
                        links.inbox.send(result)
                self._send_soon()
            case m.GetStats(request_id):
                stats = merging.added_stats([reply.stats for reply in replies], self._machines)
                stats.steps = self._num_steps - len(self._in_flight)
                stats.busy_seconds = self._busy_seconds
                self._frontend.send(m.GetStats(request_id, stats))
            case m.ClearCache(request_id):
                self._frontend.send(m.ClearCache(request_id, failed=any(r.failed for r in replies)))
            case m.Command(request_id):
                command = merging.command(replies)
                if request_id != INTERNAL_ID:
                    self._frontend.send(command)
                    self._commands.popleft()
                    if self._commands:
                        self._to_schedulers(self._commands[0])

    def _to_schedulers(self, message: m.ToScheduler) -> None:
        for links in self.schedulers:
            links.inbox.send(message)

    def _to_frontend(self, message: m.Outputs) -> None:
        self._balancer.on_finished(output.request_id for output in message.outputs if output.error)
        self._frontend.send(message)

    def _to_tiers(self, rank: int, message: m.ToTiers) -> None:
        if not isinstance(message, m.Closed):
            return self._ranks[rank].send(ForTiers(message))
        self._num_closed += 1  # This ends a rank, whose experts the others may still need.
        if self._num_closed == len(self._ranks):
            self._to_ranks(ForTiers(message))
        return None

    def _to_executor(self, rank: int, message: m.ToExecutor) -> None:
        if isinstance(message, m.StepPlan | m.Command):
            self._queues[rank].append(message)
            return self._send_soon()
        if isinstance(message, m.Finished):
            self._balancer.on_finished(message.request_ids)
        return self._ranks[rank].send(ForExecutor(message))

    def _send_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._send_queued)

    def _send_queued(self) -> None:
        """A command has collectives too, so it goes only when it is next on all ranks."""
        while len(self._in_flight) < m.STEPS_IN_FLIGHT:
            heads = [queue[0] if queue else None for queue in self._queues]
            plans = [head if isinstance(head, m.StepPlan) else None for head in heads]
            if any(plans):
                self._send_step(plans)
            elif all(heads):
                for rank, queue in zip(self._ranks, self._queues, strict=True):
                    rank.send(ForExecutor(queue.popleft()))
            else:
                return

    def _send_step(self, plans: list[m.StepPlan | None]) -> None:
        """A rebalancing goes before a step, so that no rank is closed in the middle of one."""
        if self._eplb_interval and self._num_steps and self._num_steps % self._eplb_interval == 0:
            self._to_ranks(ForExecutor(m.Command(INTERNAL_ID, m.Rebalance())))
        config, largest = self._config, max(_num_tokens(plan) for plan in plans if plan)
        in_halves = config.enable_microbatch and largest >= config.min_overlapped_tokens
        if in_halves != self._in_halves:
            self._in_halves = in_halves
            self._to_ranks(CutSteps(in_halves))
        for rank, queue, plan in zip(self._ranks, self._queues, plans, strict=True):
            rank.send(ForExecutor(stripped(plan) if plan else m.StepPlan([], [])))
            if plan:
                queue.popleft()
                self._balancer.on_planned(plan)
        self._in_flight.append(plans)
        self._num_steps += 1

    def _to_ranks(self, message: ToRank) -> None:
        for rank in self._ranks:
            rank.send(message)


def _num_tokens(plan: m.StepPlan) -> int:
    return len(plan.decodes) + sum(len(chunk.tokens) for chunk in plan.chunks)
