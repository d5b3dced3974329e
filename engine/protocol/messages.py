"""The messages that the frontend, the scheduler, the executor and the tiers exchange."""

import msgspec
from msgspec.structs import replace

from engine.config import EngineConfig
from engine.protocol.chunk import Chunk, NewPage
from engine.protocol.core_output import ExtraOutput, Output
from engine.protocol.core_request import Adapter, CoreRequest
from engine.protocol.fetches import CancelPrefetch as CancelPrefetch
from engine.protocol.fetches import Fetch as Fetch
from engine.protocol.fetches import FetchBack as FetchBack
from engine.protocol.fetches import Fetched as Fetched
from engine.protocol.fetches import FetchedBack as FetchedBack
from engine.protocol.fetches import FetchGroup as FetchGroup
from engine.protocol.fetches import Prefetch as Prefetch
from engine.protocol.model_info import ModelInfo, WindowSpec
from engine.protocol.params import Broadcast
from engine.protocol.results import Logprob
from engine.protocol.stats import Stats
from engine.protocol.towers import TowerPlan as TowerPlan
from engine.protocol.towers import TowerProgress as TowerProgress
from engine.protocol.towers import TowerResult as TowerResult
from tiers.pages import MissReason, PageRef, Placement


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


FLUSH_SECONDS = 20.0
"""How long a core may go on writing pages after Closed."""


class Closed(Message):
    """The process at the other end has gone, or wants this one to stop."""


# Starting the core


class WorkerState(msgspec.Struct):
    """What commands have changed since start-up. A restarted core restores it before serving."""

    adapters: dict[int, Adapter] = {}
    weights: str | None = None
    """The weights' digest: None before any update, and empty while some are missing."""
    sources: list[str] = []
    """The files of weight updates, oldest first."""
    asleep: bool = False


class ReplicaInfo(msgspec.Struct, frozen=True):
    index: int = 0
    sockets: str | None = None
    """The folder of the sockets through which replicas fetch each other's pages."""
    placement: str | None = None
    """On Ray, the name of its placement group."""


class CheckModel(Message):
    """Whether the model can be served, judged by a folder that has no weights yet."""

    config: EngineConfig
    folder: str


class ModelChecked(Message):
    refusal: str | None


class StartCore(Message):
    config: EngineConfig
    folder: str
    root: bytes | None = None
    """After a restart, the root key that the model must still have."""
    replica: ReplicaInfo = ReplicaInfo()
    worker_state: WorkerState = msgspec.field(default_factory=WorkerState)

    def pinned_to(self, ready: "Ready") -> "StartCore":
        """Later cores must have the model and cache size that requests were checked against."""
        on_each = ready.device_cache_tokens // self.config.cp
        config = replace(self.config, device_cache_tokens=on_each)
        return replace(self, config=config, root=ready.root)


class Ready(Message):
    vocab_size: int
    max_model_len: int
    device_cache_tokens: int
    max_num_seqs: int
    summary: list[str]
    root: bytes = b""
    weights: str = ""
    """The weights' digest, or empty if the core has none that it may serve."""
    model: ModelInfo = ModelInfo()
    page_size: int = 16
    gpu_memory_share: float = 0.0
    """How much of its GPU's memory the core holds."""

    @property
    def max_pool_tokens(self) -> int:
        """The longest sequence that the device has pages for. Window layers leave it more room."""
        if not isinstance(group := self.model.cache_group, WindowSpec):
            return self.device_cache_tokens
        window_tokens = group.max_pages(self.page_size) * self.page_size
        spare_tokens = max(0, self.device_cache_tokens - window_tokens)
        return self.device_cache_tokens + group.tables * spare_tokens

    @property
    def max_total_tokens(self) -> int:
        """The most tokens in a prompt and its reply."""
        return min(self.max_model_len, self.max_pool_tokens)


class Failed(Message):
    reason: str


# Tokenizer to scheduler, and back


class Submit(Message):
    request_id: int
    prompt: list[int]
    core_request: CoreRequest
    output: list[int] = []
    """On a replay, the tokens that an earlier core generated."""


class Abort(Message):
    request_id: int


class ReplyEnded(Message):
    """For a request that offered tools. Only the frontend's parser can tell if it called one."""

    request_id: int
    called_tool: bool


class Interrupted(Message):
    """A request's replica has crashed or been removed. Another can take the request."""

    request_id: int
    crashed: bool


class Outputs(Message):
    outputs: list[Output]


# Scheduler to executor, and back

STEPS_IN_FLIGHT = 2
"""One step runs while the next is planned and launched."""


class AddRequest(Message):
    """A new request. If it needs token masks, it is scheduled only after `RequestReady`."""

    submit: Submit


class RequestReady(Message):
    request_id: int
    error: str | None = None


class Finished(Message):
    """No later step has these requests."""

    request_ids: list[int]


class StepPlan(Message):
    decodes: list[int]
    """The request indices of sequences that go on from the token that they last sampled."""
    chunks: list[Chunk]
    """Those with one token come first."""
    new_pages: list[NewPage] = []
    last_tokens: list[int] = []
    """With pp, each decode's token, since only the last stage has seen it."""


class StepResult(Message):
    """A step's sampled tokens and prompt logprobs, in the plan's order. Its KV has been written."""

    sampled: list[Logprob]
    scored: list[Logprob]
    seconds: float
    errors: dict[int, str] = {}
    """Requests that cannot go on, and why."""
    extras: dict[int, ExtraOutput] = {}
    """By index in `sampled`."""
    drafted: int = 0
    accepted: dict[int, int] = {}
    """By request, how many draft tokens were accepted. Each adds a token to `sampled`."""
    num_lookahead_tokens: int = 0
    """The room for drafts that each decode's pages should have."""
    waited_for_pages: bool = False
    """Some were still arriving, so `seconds` does not tell what its tokens cost."""


class WeightsChanged(Message):
    """The new root key and weights digest. The digest is empty if nothing can be served."""

    root: bytes
    weights: str


# Scheduler to tier manager, and back. Those that load pages are in fetches.py.


class Store(Message):
    pages: list[PageRef]


class Touch(Message):
    """All the pages of one cache hit, whose eviction scores are to be raised in every tier.

    A tier that has lost one copies it again, so they too are held until `Stored`.
    """

    pages: list[PageRef]
    rescore: bool = False
    """They are no hit. Replace their scores in the host tier, even with lower ones."""


class Stored(Message):
    pages: list[Placement]


class HoldForPeer(Message):
    """From the tier manager: hold the leading pages of these for a peer, until Stored."""

    number: int
    keys: list[bytes]


class HeldForPeer(Message):
    number: int
    pages: list[Placement]


class Draining(Message):
    """The frontend has gone, so wait for nothing more from it."""


# Between a replica and the frontend


class PagesMissing(Message):
    """A core's own tiers lack the last `pages` that a request could reuse."""

    request_id: int
    pages: int


class PageSource(Message):
    """Which replica has the missing pages, if any. With `computing`, another will follow."""

    request_id: int
    replica: int | None = None
    computing: bool = False
    computed: int = 0
    """How many of the last pages the prefill replica computed. `miss` says why."""
    miss: MissReason | None = None


class ExternalLoad(Message):
    """A shared replica's requests from other frontends, and the newest one's fingerprints."""

    running: int
    fingerprints: list[int] = []


class ReplicasChanged(Message):
    """Some frontend has added or removed a replica."""


# Queries from the frontend. Each comes back with its answer filled in.


class GetStats(Message):
    request_id: int
    stats: Stats | None = None


class ClearCache(Message):
    request_id: int
    tenant: bytes | None = None
    """Whose pages to erase, or None for all."""
    failed: bool = False


class Profile(Message):
    request_id: int
    start: bool
    trace_file: str | None = None
    error: str | None = None


class LoadAdapter(Message):
    adapter: Adapter


class UnloadAdapter(Message):
    number: int


class LoadWeights(Message):
    source: str
    """A safetensors file, or a folder of them."""


class ReceiveWeights(Message):
    broadcast: Broadcast
    place: tuple[int, int] = (0, 1)
    """This replica's position among those that are up now, and their number."""


class Sleep(Message):
    pass


class Wake(Message):
    pass


class Rebalance(Message):
    """Replicate the busiest experts. The core sends this to its own ranks."""


Action = LoadAdapter | UnloadAdapter | LoadWeights | ReceiveWeights | Sleep | Wake | Rebalance


class Command(Message):
    """A change to the core's adapters, weights or sleep state, which the executor makes."""

    request_id: int
    action: Action
    error: str | None = None
    worker_state: WorkerState | None = None
    """In the answer, the state after the change."""


Query = GetStats | ClearCache | Profile | Command


class Pause(Message):
    """To the tokenizer actor: hold new requests, and answer once the running ones have ended."""

    request_id: int


class Resume(Message):
    """To the tokenizer actor: run requests on these weights, or reject them with `refusal`."""

    weights: str
    version: str
    refusal: str | None = None


ToCore = StartCore | Submit | Abort | ReplyEnded | Query | PageSource | ReplicasChanged
ToFrontend = Ready | Failed | Outputs | Query | PagesMissing | ExternalLoad | ReplicasChanged
ToExecutor = StepPlan | TowerPlan | AddRequest | Finished | ClearCache | Profile | Command
FromExecutor = RequestReady | StepResult | TowerResult | TowerProgress | WeightsChanged
FromTiers = Fetched | FetchedBack | Stored | HoldForPeer
ToScheduler = Submit | Abort | ReplyEnded | FromExecutor | FromTiers | Query | Closed | PageSource
PageTransfer = Fetch | FetchGroup | FetchBack | Prefetch | Store | Touch
ForPeers = PageSource | HeldForPeer | Draining
ToTiers = PageTransfer | CancelPrefetch | ForPeers | GetStats | ClearCache | Closed
