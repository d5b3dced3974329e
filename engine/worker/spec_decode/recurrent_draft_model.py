"""A draft model with recurrent layers, whose state cannot be rewound past a wrong draft."""

from msgspec.structs import replace

from engine.protocol.chunk import Chunk
from engine.worker.spec_decode.draft_model import DraftModelProposer
from engine.worker.spec_decode.network_proposer import DraftChunk, DraftState
from engine.worker.spec_decode.proposer import MAX_DRAFT_TOKENS, DraftContext

SNAPSHOTS = 2
"""A request's first pages hold the state after its accepted tokens, and that after its drafts."""


class RecurrentDraftProposer(DraftModelProposer):
    """It reads the accepted drafts again, from the first snapshot. It has no prefix cache."""

    max_decode_tokens = MAX_DRAFT_TOKENS + 1
    caches_pages = False
    max_sequences = 16
    """The most requests that it drafts for in a step, since each takes a slot of state."""

    def _chunk(self, index: int, seq: DraftContext, chunk: DraftChunk) -> Chunk:
        size, length = self._config.cache_layout.snapshot_pages, len(seq.tokens)
        accepted, drafted = chunk.pages[:size], chunk.pages[size : SNAPSHOTS * size]
        source = accepted if chunk.start <= length else drafted
        return replace(
            super()._chunk(index, seq, chunk),
            pages=chunk.pages[SNAPSHOTS * size :],
            restore_from=source if chunk.start else [],
            snapshot_to=accepted if chunk.start < length else drafted,
        )

    def _grow(self, state: DraftState, tokens: int) -> bool:
        snapshots = SNAPSHOTS * self._config.cache_layout.snapshot_pages
        return super()._grow(state, snapshots * self._limits.page_size + tokens)

    def _advance(self, seq: DraftContext, num_computed: int) -> None:
        self._states[seq].num_computed = num_computed

    def _confirm(self, seq: DraftContext, hits: int) -> None:
        """No state was kept at the last of them."""

    def _find_pages(self, seq: DraftContext) -> None:
        """KV alone would be of no use."""

    async def _load(self, seq: DraftContext) -> None:
        """No tier has its pages."""
