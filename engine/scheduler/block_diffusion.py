"""Scheduling for block diffusion, where each pass over a block of masked tokens is a chunk.

A pass writes the KV of masks, so it does not count as computed. The next block's first pass starts
one block earlier, and so writes the finished block's KV with no step of its own.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import exp, isfinite
from typing import Any

from msgspec.structs import replace

from engine.ipc.mailbox import Address
from engine.protocol import messages as m
from engine.protocol.chunk import Chunk
from engine.protocol.core_output import Output
from engine.protocol.diffusion import BlockDiffusion
from engine.protocol.results import Logprob
from engine.scheduler.outputs import append_tokens
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Sequence


def choose_unmasked(settings: BlockDiffusion, step: int, confidences: list[float]) -> list[int]:
    """Which of a block's masked tokens to fix in its pass number `step`. Ties go to the first."""
    share, rest = divmod(settings.block_length, settings.denoising_steps)
    count, order = share + (step < rest), list(range(len(confidences)))
    if settings.unmasking_strategy != "sequential":
        order.sort(key=lambda index: -confidences[index])
    if settings.unmasking_strategy == "low_confidence_dynamic":
        count = max(count, sum(each > settings.confidence_threshold for each in confidences))
    return order[:count]


@dataclass(slots=True, eq=False, kw_only=True)
class BlockSequence(Sequence):
    settings: BlockDiffusion
    fixed: dict[int, Logprob] = field(default_factory=dict)
    """By position, the tokens that passes have fixed in the block that follows `tokens`."""
    num_passes: int = 0
    awaits_pass: bool = False

    @property
    def block(self) -> range:
        """The positions that it is denoising. A reply's first block has the prompt's end."""
        length = self.settings.block_length
        start = len(self.tokens) // length * length
        return range(start, start + length)

    @property
    def num_new_tokens(self) -> int:
        return 0 if self.awaits_pass else self.block.stop - self.num_computed_tokens

    def schedule_chunk(self, num_scheduled_tokens: int) -> Chunk:
        is_pass = num_scheduled_tokens == self.num_new_tokens
        chunk = Sequence.schedule_chunk(self, num_scheduled_tokens)
        chunk.do_sample = False
        if is_pass:
            rest, mask = range(len(self.tokens), self.block.stop), self.settings.mask_token
            chunk.tokens += [self.fixed[at].token_id if at in self.fixed else mask for at in rest]
            chunk.target_ids = chunk.tokens
            chunk.masked = [at for at in rest if at not in self.fixed]
            chunk.denoising_step = self.num_passes
            self.num_computed_tokens, self.awaits_pass = self.block.start, True
        return chunk

    def unmask(self, masked: list[int], draws: list[Logprob]) -> list[Logprob]:
        """Take in a pass. Returns the block's new tokens, once none is masked."""
        self.awaits_pass = False
        if broken := [draw for draw in draws if not isfinite(draw.logprob)]:
            return broken
        confidences = [exp(draw.logprob) for draw in draws]
        for index in choose_unmasked(self.settings, self.num_passes, confidences):
            self.fixed[masked[index]] = draws[index]
        self.num_passes += 1
        if len(self.tokens) + len(self.fixed) < self.block.stop:
            return []
        fixed, self.fixed, self.num_passes = self.fixed, {}, 0
        return [fixed[at] for at in sorted(fixed)]


class BlockScheduler(Scheduler):
    """No sequence ever decodes. The shortest chunks go first, so passes come before prompts."""

    def __init__(self, settings: BlockDiffusion, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._block_length = settings.block_length
        self._new_sequence = partial(BlockSequence, settings=settings)

    def update_from_output(
        self, result: m.StepResult, frontend: Address[m.Outputs] | None = None
    ) -> list[Output]:
        """Blocks join their sequences only after pages were published, since their KV is stale."""
        passes = [pair for pair in self._steps_in_flight[0].prefills if pair[1].masked]
        errors, outputs = super().update_from_output(result, frontend), list[Output]()
        draws = iter(result.scored)
        for sequence, chunk in passes:
            assert isinstance(sequence, BlockSequence)
            own = list(islice(draws, len(chunk.masked)))
            if not sequence.finished and (tokens := sequence.unmask(chunk.masked, own)):
                outputs += append_tokens([sequence] * len(tokens), replace(result, sampled=tokens))
                self._free_if_done(sequence)
        self._totals.generated_tokens += len(outputs)
        if frontend and outputs:
            frontend.send(m.Outputs(outputs))
        return errors + outputs

    def _reserve_for(self, oldest: Sequence) -> int:
        block = min(oldest.num_new_tokens, self._block_length)
        return max(super()._reserve_for(oldest), block)

    def _fit_chunk(self, sequence: Sequence, budget: int) -> int:
        """Whole blocks, and no more than its pages hold. The next page is taken when it is due."""
        cache, length = self.cache, self._block_length
        count = super()._fit_chunk(sequence, budget) // length * length
        room = len(sequence.pages) * cache.page_size - sequence.num_computed_tokens
        if count > room and cache.pool.available:
            sequence.pages += cache.pool.allocate(1)
            return count
        return min(count, room)
