"""The interface of a speculative decoding method, and the estimate of its acceptance rate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from engine.protocol.core_request import CoreRequest
from engine.worker.devices.device import Stream
from engine.worker.model_runner import ModelRunner
from engine.worker.step import Step

_PRIOR_TRIES = 4  # the weight of a prior, in samples
MAX_DRAFT_TOKENS = 16
"""The most tokens that are drafted for one request in one step."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class DraftContext:
    """A request's prompt, and its reply so far."""

    core_request: CoreRequest
    tokens: list[int]
    max_length: int
    """Its length if it reaches `max_tokens`."""
    in_flight: list[int] | None = None
    """The drafts of a step that is still sampling its next tokens, or None if no step is."""
    erased: bool = False
    """The cache was cleared while it ran."""

    @property
    def cacheable(self) -> bool:
        return self.core_request.cache_store and not self.erased

    @property
    def num_prompt_tokens(self) -> int:
        return self.max_length - self.core_request.max_tokens


class KeptTokens(NamedTuple):
    """The tokens of one request that a step computed and kept."""

    seq: DraftContext
    start: int
    rows: range
    """Their rows in the step's hidden states."""


class JointDraft(msgspec.Struct):
    """Drafts that need every tensor-parallel rank, since each has only some of the model's KV."""

    request_indices: list[int]
    lengths: list[int]
    """How many tokens of each request have KV."""
    depth: int


class Proposer(ABC):
    """A wrong draft costs only time, so a proposer may ignore any of a request's settings."""

    drafts_ahead = False
    """Whether it can draft for a request that has tokens `in_flight`."""

    @abstractmethod
    def acceptance_probs(self, seq: DraftContext, most: int) -> list[float]:
        """For up to `most` drafts: the chance that each is accepted, if those before it are."""

    @abstractmethod
    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        """Draft up to `counts` tokens for each request. Called before every step, even if empty."""

    @abstractmethod
    def remove_request(self, seq: DraftContext) -> None: ...

    def start(self, compute: Stream) -> None:  # noqa: B027
        """Take all the memory that it needs, before the model's pages take the rest."""

    def attach(self, target: ModelRunner, root: Callable[[], bytes]) -> None:  # noqa: B027
        """The served model's runner has started. `root` computes its root key, which takes time."""

    def seconds(self, batch_size: int) -> float:
        """The time to draft one more token for each of `batch_size` requests."""
        return 0.0

    async def join(self, draft: JointDraft) -> None:  # noqa: B027
        """Compute this rank's part of the drafting rank's drafts."""

    def launched(self, step: Step) -> None:  # noqa: B027
        """The target's step has just been queued, with nothing behind it yet."""

    def observe(self, runs: Iterable[KeptTokens], seconds: float) -> None:  # noqa: B027
        """The oldest step has ended."""

    def clear(self) -> None:  # noqa: B027
        """Empty the proposer's prefix cache."""

    async def drain(self) -> None:  # noqa: B027
        """End its background work, before a command that may move or change the weights."""

    def sleep(self) -> None:  # noqa: B027
        """Free device memory. This and `wake` block, and no step is in flight."""

    def wake(self) -> None:  # noqa: B027
        """Undo `sleep`."""


class AcceptanceRate:
    """A moving average of accepted drafts, which stays near `prior` while it has few samples.

    A request's rate has the rate of all requests as its prior, and updates that too.
    """

    def __init__(self, prior: "float | AcceptanceRate") -> None:
        self._prior = prior
        self._decay = 0.97 if isinstance(prior, AcceptanceRate) else 0.995
        self._hits = self._tries = 0.0

    def __float__(self) -> float:
        return (self._hits + _PRIOR_TRIES * float(self._prior)) / (self._tries + _PRIOR_TRIES)

    def record(self, hits: int, tries: int = 1) -> None:
        """With no tries, old samples only fade, so that a proposer that failed is tried again."""
        self._hits = self._hits * self._decay + hits
        self._tries = self._tries * self._decay + tries
        if isinstance(self._prior, AcceptanceRate):
            self._prior.record(hits, tries)
