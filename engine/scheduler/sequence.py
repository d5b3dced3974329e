"""One request, as the scheduler sees it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from engine.protocol.chunk import Chunk
from engine.protocol.core_output import CacheHit
from engine.protocol.core_request import CoreRequest
from engine.protocol.page_hashes import PageHashes
from engine.protocol.results import Logprob
from engine.scheduler.eviction_priority import EvictionPriority
from engine.scheduler.ghost_entries import Fingerprints


@dataclass(slots=True, eq=False)
class Sequence:
    request_id: int
    core_request: CoreRequest
    queue_time: float
    """Its arrival, moved by its priority. The earliest is admitted first and preempted last."""
    num_prompt_tokens: int
    tokens: list[int]
    """The prompt, and the output that has been committed."""
    page_hashes: PageHashes
    eviction_priority: EvictionPriority
    cacheable: bool
    """Whether the pages that it computes may be published."""
    max_length: int
    """Its length once it has generated `max_tokens`."""
    max_computed_tokens: int
    """One less than that, or with longrope, the length beyond which its KV is computed anew."""

    request_index: int = -1
    num_computed_tokens: int = 0
    """Tokens whose KV is in `pages`, counting the steps in flight but not their drafts."""
    num_steps_in_flight: int = 0
    num_hit_pages: int = 0
    """Leading pages of full attention that came from the cache at its last admission."""
    num_device_hits: int = 0
    num_stored_pages: int = 0
    """If more than it hit, the leading pages that a lower tier has."""
    num_published_pages: int = 0
    pages: list[int] = field(default_factory=list)
    duplicates: list[int] = field(default_factory=list)
    """Copies of its pages that others published first. It holds them, as parents of its own."""
    waiting_for_executor: bool = True
    """Its grammar is still being loaded."""
    waiting_for_fetch: bool = False
    num_reads_in_flight: int = 0
    """Of later pages, which load while it computes earlier ones."""
    waiting_for_key: bytes | None = None
    """The first page that it lacked when it last tried for admission."""
    finished: bool = False
    fingerprints: Fingerprints | None = None
    admitted_at: float = 0.0
    cache_hit: CacheHit | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    @property
    def is_fetching(self) -> bool:
        """Whether the tiers may write to its pages, so that it cannot give them up."""
        return self.waiting_for_fetch or self.num_reads_in_flight > 0

    @property
    def lora_id(self) -> int | None:
        adapter = self.core_request.adapter
        return adapter.number if adapter and not adapter.virtual_tokens else None

    @property
    def needs_prompt_states(self) -> bool:
        """Whether it needs the hidden state of every prompt token, so that it can reuse no page."""
        wanted = self.core_request.prompt_logprobs is not None or self.core_request.pools_all_tokens
        return wanted and not self.num_output_tokens

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_remaining_tokens(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def num_new_tokens(self) -> int:
        """The tokens that it has yet to prefill."""
        return len(self.tokens) - self.num_computed_tokens

    def switch_to_long_rope(self, root: bytes) -> None:
        self.core_request = replace(self.core_request, short_rope="")
        self.page_hashes = PageHashes(root, self.core_request, self.page_hashes.page_size)
        self.max_computed_tokens = self.max_length - 1

    def schedule_chunk(self, num_scheduled_tokens: int) -> Chunk:
        start, end = self.num_computed_tokens, self.num_computed_tokens + num_scheduled_tokens
        self.num_computed_tokens = end
        self.num_steps_in_flight += 1
        samples = not self.num_new_tokens
        return Chunk(
            self.request_id,
            self.request_index,
            start,
            self.tokens[start:end],
            self.pages.copy(),
            self.core_request,
            samples,
            self.tokens[start + 1 : end + 1] if self.needs_prompt_states else [],
            self.num_output_tokens,
            self.tokens.copy() if samples and self.core_request.logits_params else [],
            self.max_computed_tokens,
            self.num_hit_pages * self.page_hashes.page_size,
        )
