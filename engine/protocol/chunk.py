"""What the scheduler tells the executor about one sequence."""

import msgspec

from engine.protocol.core_request import CoreRequest
from engine.protocol.towers import Embedded
from tiers.pages import Placement


class Chunk(msgspec.Struct, array_like=True):
    """Tokens of one sequence to compute from position `start`, and all else about the sequence."""

    request_id: int
    request_index: int
    """Where the worker keeps its state, until it finishes or is preempted."""
    start: int
    tokens: list[int]
    pages: list[int]
    core_request: CoreRequest
    do_sample: bool
    target_ids: list[int] = []
    """For prompt logprobs: `target_ids[i]` is the prompt token that follows `tokens[i]`."""
    num_output_tokens: int = 0
    """How many of the sequence's tokens it generated, before a preemption or a restart."""
    history: list[int] = []
    """All the sequence's tokens, if it samples with `logits_params`."""
    max_computed_tokens: int = 0
    """No step may compute the sequence any further."""
    num_cached_tokens: int = 0
    """`pages` already hold these, and may be shared. Only a cache group's layers write them."""
    pages_for_peer: list[tuple[bytes, Placement]] = []
    """If another replica waits for them, the key and the place of each page that this fills."""

    first_window_page: int = 0
    window_pages: list[tuple[int, ...]] = []
    """From `first_window_page` on: for each page, its entry in each of the window's tables."""
    restore_from: list[int] = []
    """The pages of a snapshot of the recurrent state to start from."""
    snapshot_to: list[int] = []
    """The pages to save the state in, after this chunk."""
    rolling_snapshot_to: list[int] = []
    """The pages to save it in before each decode at a multiple of `StateSpec.rolling_interval`."""
    embedded: list[Embedded] = []
    """What the tower made of its image or audio tokens."""

    masked: list[int] = []
    """In a pass of block diffusion, the positions to draw tokens for."""
    denoising_step: int = 0


NewPage = tuple[int, int, int, int]
"""A page that a decode has gained: its request index, a page table, a place there, and the page."""
