"""One request, as the scheduler sees it."""

from dataclasses import dataclass, field

from engine.messages import PENDING, Chunk, Reuse
from engine.params import SamplingParams
from engine.results import FinishReason
from engine.scheduler.worth import Worth


@dataclass(slots=True, eq=False)
class Sequence:
    request: int
    params: SamplingParams
    prompt_length: int
    tokens: list[int]
    """The prompt, and the output that has been committed."""
    root: bytes
    keys: list[bytes]
    """One for each full page of `tokens`, once it is needed."""
    worth: Worth
    shared: bool
    """Whether the pages that it computes may be published."""

    pages: list[int] = field(default_factory=list)
    twins: list[int] = field(default_factory=list)
    """Pages that another sequence published first. Held, as parents of this one's later pages."""
    planned: int = 0
    """Tokens whose KV is in `pages`, or will be when the steps in flight end."""
    published: int = 0
    """Pages that have been offered to the pool and the tiers."""
    steps_in_flight: int = 0
    awaited: int = 0
    """Tokens that steps in flight are sampling."""
    fetching: bool = False
    finished: bool = False
    blocked_on: bytes | None = None
    """A page that another sequence was computing when this one last tried for admission."""
    reuse: Reuse | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def owed(self) -> int:
        """Tokens that could be computed now."""
        if self.fetching or self.generated + self.awaited == self.params.max_tokens:
            return 0
        return len(self.tokens) + self.awaited - self.planned

    def take(self, count: int) -> Chunk:
        """Plan the next `count` owed tokens."""
        samples = count == self.owed
        tokens = self.tokens[self.planned : self.planned + count] or [PENDING]
        params = self.params if samples else None
        chunk = Chunk(self.request, self.planned, tokens, self.pages.copy(), params)
        self.planned += count
        self.steps_in_flight += 1
        self.awaited += samples
        return chunk

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.awaited -= 1
        if token in self.params.stop_token_ids:
            return "stop"
        return "length" if self.generated == self.params.max_tokens else None
