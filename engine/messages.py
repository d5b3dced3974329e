"""Everything that actors say to one another. Internal."""

from typing import Any

import msgspec

from engine.config import EngineConfig
from engine.params import SamplingParams
from engine.results import FinishReason
from tiers.pages import DiskStats, MemoryStats, Miss, PageRef, Tier


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Closed(Message):
    """The process at the other end has gone, or wants this one to stop."""


# Starting the core


class Start(Message):
    config: EngineConfig
    folder: str


class Ready(Message):
    vocab_size: int
    max_model_len: int
    device_cache_tokens: int
    max_num_seqs: int
    summary: list[str]


class Failed(Message):
    reason: str


# Tokenizer to scheduler, and back


class Submit(Message):
    """A request that has been checked. Its params name a seed, a length and every end token."""

    request: int
    prompt: list[int]
    params: SamplingParams


class Abort(Message):
    request: int


class Reuse(msgspec.Struct, array_like=True):
    tokens_by_tier: dict[str, int]
    miss: Miss | None


class Output(msgspec.Struct, array_like=True):
    request: int
    tokens: list[int]
    logprobs: list[float]
    finish: FinishReason | None = None
    reuse: Reuse | None = None
    """Given with a request's first output."""
    error: str | None = None


class Outputs(Message):
    outputs: list[Output]


# Scheduler to executor, and back

STEPS_IN_FLIGHT = 2
"""One step runs while the next is planned and launched."""

PENDING = -1
"""Stands for the token that the step before this one is still sampling."""


class Chunk(msgspec.Struct, array_like=True):
    """Some tokens of one sequence. `params` is set if a token is to be sampled after them."""

    request: int
    start: int
    tokens: list[int]
    pages: list[int]
    params: SamplingParams | None


class StepPlan(Message):
    chunks: list[Chunk]
    """Those with one token come first."""


class StepResult(Message):
    """A token and its logprob for each chunk that asked. The step's KV has been written."""

    tokens: list[int]
    logprobs: list[float]
    seconds: float


# Scheduler to tier manager, and back


class Fetch(Message):
    request: int
    pages: list[PageRef]
    compute_seconds_per_page: float


class Fetched(Message):
    """The source of each page, up to the first that was not found. Their bytes have arrived."""

    request: int
    tiers: list[Tier]
    miss: Miss | None


class Prefetch(Message):
    pages: list[PageRef]
    compute_seconds_per_page: float


class Store(Message):
    pages: list[PageRef]


class Stored(Message):
    pages: list[int]


# Questions from the front. Each passes through the scheduler, and the tier manager answers.


class Stats(msgspec.Struct):
    running: int
    queued: int
    steps: int
    busy_seconds: float
    preemptions: int
    computed_tokens: int
    generated_tokens: int
    cached_tokens_by_tier: dict[str, int]
    page_tokens: int
    page_bytes: int
    device: MemoryStats
    host: MemoryStats | None = None
    disk: DiskStats | None = None


class GetStats(Message):
    request: int
    stats: Stats | None = None


class Clear(Message):
    request: int
    failed: bool = False


Question = GetStats | Clear


class Call(Message):
    """From a caller in the front process: pass this on, and send what comes of it to `caller`."""

    request: Submit | Question
    caller: Any


ToCore = Start | Submit | Abort | Question
ToFront = Ready | Failed | Outputs | Question
ToScheduler = Submit | Abort | StepResult | Fetched | Stored | Question | Closed
ToTiers = Fetch | Prefetch | Store | Question | Closed
ToTokenizer = Call | Abort | ToFront | Closed
