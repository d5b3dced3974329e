"""The messages between a core and its ranks."""

from engine.protocol import messages as m
from tiers.pages import Tier


class StartRank(m.Message):
    start: m.StartCore
    rank: int
    address: str
    """The IP address at which the other ranks reach this one."""


class StoreEntry(m.Message):
    """An entry of torch.distributed's rendezvous store. The core forwards it to all ranks."""

    key: str
    value: bytes


class RankReady(m.Message):
    """A rank has loaded. Every field but `machine` must be the same on all ranks."""

    machine: str
    root: bytes
    weights: str
    worker_state: m.WorkerState
    page_bytes: int
    capacities: dict[Tier, int]


class ForExecutor(m.Message):
    message: m.ToExecutor


class CutSteps(m.Message):
    """Whether the steps that follow run as two microbatches, which all ranks must agree on."""

    in_halves: bool


class ForTiers(m.Message):
    message: m.ToTiers


class RankDone(m.Message):
    """A rank has written its pending pages, and stopped."""


RankReply = m.FromExecutor | m.Fetched | m.Stored | m.HoldForPeer | m.Query | m.PagesMissing
ToRank = StartRank | StoreEntry | ForExecutor | CutSteps | ForTiers
FromRank = StoreEntry | RankReady | RankDone | m.Failed | RankReply
