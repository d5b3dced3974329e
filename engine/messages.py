"""Everything that actors say to one another. Internal."""

from typing import Any

import msgspec

from engine.config import EngineConfig
from engine.grammars.spec import CompiledGrammar, Vocabulary
from engine.latency import Latencies
from engine.params import LogprobsMode, Retention
from engine.results import FinishReason, Logprob
from tiers.pages import DiskStats, MemoryStats, Miss, PageRef, Tier


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


FLUSH_SECONDS = 20.0
"""How long a core may go on writing pages after Closed."""


class Closed(Message):
    """The process at the other end has gone, or wants this one to stop."""


# Starting the core


class Start(Message):
    config: EngineConfig
    folder: str
    root: bytes | None = None
    """After a restart, the root key that the model must still have."""


class Ready(Message):
    vocab_size: int
    max_model_len: int
    device_cache_tokens: int
    max_num_seqs: int
    summary: list[str]
    root: bytes = b""


class Failed(Message):
    reason: str


# Tokenizer to scheduler, and back


class Steering(msgspec.Struct, kw_only=True):
    """What is done to a request's logits beyond temperature, top-k and top-p."""

    logit_bias: dict[int, float] = {}
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    first_tokens: list[int] = []
    grammar: CompiledGrammar | None = None
    vocabulary: Vocabulary | None = None
    min_p: float = 0.0
    typical_p: float = 1.0
    top_logprobs: int | None = None
    """None leaves a token's logprob as the sampler gave it."""
    logprobs_mode: LogprobsMode = "raw_logprobs"


class Recipe(msgspec.Struct, kw_only=True):
    """A request's parameters, checked, and with nothing left to a default."""

    max_tokens: int = 1
    end_tokens: list[int] = []
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    steering: Steering | None = None
    prompt_logprobs: int | None = None
    priority: int = 0
    cache_salt: str | None = None
    cache_store: bool = True
    cache_retention: list[Retention] = []


class Submit(Message):
    request: int
    prompt: list[int]
    recipe: Recipe
    output: list[int] = []
    """What an earlier core had generated."""


class Abort(Message):
    request: int


class Reuse(msgspec.Struct, array_like=True):
    tokens_by_tier: dict[str, int]
    miss: Miss | None


class Output(msgspec.Struct, array_like=True):
    request: int
    tokens: list[Logprob]
    finish: FinishReason | None = None
    reuse: Reuse | None = None
    """Given with a request's first output, as are the prompt's logprobs."""
    prompt_logprobs: list[Logprob] = []
    error: str | None = None


class Outputs(Message):
    outputs: list[Output]


# Scheduler to executor, and back

STEPS_IN_FLIGHT = 2
"""One step runs while the next is planned and launched."""

PENDING = -1
"""Stands for the token that the step before this one is still sampling."""


class Prepare(Message):
    """Set up a request's steering. It is not scheduled until the answer comes."""

    submit: Submit


class Prepared(Message):
    request: int
    error: str | None = None


class Forget(Message):
    """No later step has these steered requests."""

    requests: list[int]


class Chunk(msgspec.Struct, array_like=True):
    """Some tokens of one sequence."""

    request: int
    start: int
    tokens: list[int]
    pages: list[int]
    recipe: Recipe
    samples: bool
    """Whether a token is to be sampled after them."""
    targets: list[int] = []
    """Tokens to score, one after each of the first of `tokens`."""


class StepPlan(Message):
    chunks: list[Chunk]
    """Those with one token come first."""


class StepResult(Message):
    """What the step's chunks asked for, in their order. Its KV has been written."""

    sampled: list[Logprob]
    scored: list[Logprob]
    seconds: float
    errors: dict[int, str] = {}
    """Requests that cannot go on, and why."""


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
    prompt_tokens: int = 0
    saved_prefill_seconds: float = 0.0
    pages_to_device: int = 0
    pages_to_host: int = 0
    core_restarts: int = 0
    latencies: Latencies | None = None
    host: MemoryStats | None = None
    disk: DiskStats | None = None


class GetStats(Message):
    request: int
    stats: Stats | None = None


class Clear(Message):
    request: int
    failed: bool = False


class Profile(Message):
    """This one is the executor's to answer."""

    request: int
    start: bool
    trace_file: str | None = None
    error: str | None = None


Question = GetStats | Clear | Profile


class Call(Message):
    """From a caller in the front process: pass this on, and send what comes of it to `caller`."""

    request: Submit | Question
    caller: Any
    reply: Any = None
    """For a Submit, the `Reply` that turns its outputs into deltas."""


ToCore = Start | Submit | Abort | Question
ToFront = Ready | Failed | Outputs | Question
ToExecutor = StepPlan | Prepare | Forget | Profile
ToScheduler = Submit | Abort | Prepared | StepResult | Fetched | Stored | Question | Closed
ToTiers = Fetch | Prefetch | Store | GetStats | Clear | Closed
ToTokenizer = Call | Abort | ToFront | Closed
