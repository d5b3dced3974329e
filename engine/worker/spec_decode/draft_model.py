"""Speculative decoding with a small draft model of the same vocabulary."""

import asyncio
import time
from collections.abc import Iterable

from engine.protocol.core_request import CoreRequest
from engine.worker.model_loader import ModelBundle
from engine.worker.model_runner import RunnerConfig
from engine.worker.spec_decode.network_proposer import DraftChunk, NetworkProposer, Round
from engine.worker.spec_decode.proposer import DraftContext, KeptTokens

_PREFILL_SHARE = 0.25
"""The most time that the draft model spends on prefill, as a share of the target model's time."""

_MAX_CREDIT = 2.0


class DraftModelProposer(NetworkProposer):
    """It prefills a request only once drafts are wanted, a chunk per step, with a prefix cache."""

    reads_target = False
    max_decode_tokens = 2
    """The most tokens that it is behind after a step. Any more count as prefill."""

    def __init__(self, bundle: ModelBundle, config: RunnerConfig, target_vocab_size: int) -> None:
        super().__init__(bundle, config)
        self._credit = 0.0
        self._last_shared_token = min(bundle.model.vocab_size, target_vocab_size) - 1

    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        for seq in counts:
            if not (state := self._states[seq]).loading:
                state.loading = self.cache.start(self._load(seq))
        await self._wait_for_pages(counts)
        counts = {seq: n for seq, n in counts.items() if not self._states[seq].is_loading}
        if not (round_ := self._first_round(counts)):
            return {}
        started = time.perf_counter()
        drafts = {seq: list[int]() for seq, chunk in round_ if chunk.do_sample}
        await self._extend(round_, drafts)
        await self._end_steps()
        if any(len(chunk.tokens) > self.max_decode_tokens for _, chunk in round_):
            self._credit -= time.perf_counter() - started
        for seq, chunk in round_:
            self._advance(seq, chunk.start + len(chunk.tokens))
        return await self._draft_remaining(round_, drafts, counts)

    def observe(self, runs: Iterable[KeptTokens], seconds: float) -> None:
        super().observe(runs, seconds)
        self._credit = min(self._credit + _PREFILL_SHARE * seconds, _MAX_CREDIT)

    def _target_token(self, token: int) -> int:
        """Two models of one tokenizer may differ in how many added or padding tokens end it."""
        return min(token, self._last_shared_token)

    async def _load(self, seq: DraftContext) -> None:
        state, size = self._states.get(seq), self._limits.page_size
        pages = await self.cache.load(seq, range((len(seq.tokens) - 1) // size))
        if state and state.loading is asyncio.current_task():
            state.pages, state.num_computed = pages, len(pages) * size
        else:
            self._pool.release(pages)

    def _first_round(self, counts: dict[DraftContext, int]) -> Round:
        """Each request's uncomputed tokens, as far as the prefill budget allows. Shortest first."""
        for seq in counts:
            self._find_pages(seq)
        spare = self._limits.max_tokens - self.max_decode_tokens * self._limits.max_sequences
        spare, round_ = spare if self._credit > 0 else 0, Round()
        for seq in sorted(counts, key=self._num_new_tokens)[: self._limits.max_sequences]:
            needed, state = self._num_new_tokens(seq), self._states[seq]
            count = needed if needed <= self.max_decode_tokens else min(needed, spare)
            if not (count and self._make_room(seq, counts)):
                continue
            spare -= count if needed > self.max_decode_tokens else 0
            start, request = state.num_computed, _sampling_only(seq.core_request)
            tokens = [min(t, self._last_shared_token) for t in seq.tokens[start : start + count]]
            round_.append((seq, DraftChunk(start, tokens, state.pages, request, count == needed)))
        return sorted(round_, key=lambda entry: len(entry[1].tokens))

    def _num_new_tokens(self, seq: DraftContext) -> int:
        return len(seq.tokens) - self._states[seq].num_computed

    def _make_room(self, seq: DraftContext, counts: dict[DraftContext, int]) -> bool:
        """Allocate pages for all of `seq`, if need be from requests that are not drafting now."""
        idle = (state for other, state in self._states.items() if other not in counts)
        while not self._grow(self._states[seq], len(seq.tokens) + counts[seq] - 1):
            if (state := next(idle, None)) is None:
                return False
            self._release(state)
        return True

    def _find_pages(self, seq: DraftContext) -> None:
        state, size = self._states[seq], self._limits.page_size
        first, last = state.num_computed // size, (len(seq.tokens) - 1) // size
        for index in range(first, last):
            if (page := self.cache.find(seq, index)) is None:
                return
            self._pool.release(state.pages[index : index + 1])
            state.pages[index : index + 1], state.num_computed = [page], (index + 1) * size

    def _confirm(self, seq: DraftContext, hits: int) -> None:
        state = self._states[seq]
        if state.drafts:  # the last of them was not read
            read = state.drafted_at + min(hits, len(state.drafts) - 1)
            self._advance(seq, min(read, len(seq.tokens) - 1))


def _sampling_only(request: CoreRequest) -> CoreRequest:
    """With the target's seed, the draft picks the same token wherever their distributions agree."""
    return CoreRequest(
        seed=request.seed, temperature=request.temperature, top_k=request.top_k, top_p=request.top_p
    )
