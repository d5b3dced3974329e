"""What operations are told besides their tensors: a step's batch, routing and sampling."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The attention metadata of one step. Tensors are on the device, and int32 unless they say.

    Padding is a sequence of length 0 whose slots are -1. It stores and reads no KV. Among the
    decodes it has one token, and after them any number, or none.
    """

    positions: Tensor
    """[tokens]: each token's row in the rope table, which is usually its position."""
    slots: Tensor
    """[tokens]: where each token's KV goes, as page * page_size + offset. -1 stores nothing."""
    query_starts: Tensor
    """[sequences + 1]: each sequence's first row, then the number of rows."""
    lengths: Tensor
    """[sequences]: each sequence's length, this step's tokens included."""
    page_starts: Tensor
    """[sequences]: where each sequence's page numbers begin in `pages`."""
    pages: Tensor
    """The page numbers of all sequences, end to end."""
    decodes: int
    """This many sequences come first and have one token each."""
    longest_query: int
    """The most tokens that any sequence has in this step."""
    common_pages: Tensor | None = None
    """[decodes]: how many leading pages a decode shares with the one before it.

    For cascade attention. A group with one prefix reads 0, n, n, ... and each of its decodes
    attends to the whole of those n pages. This only saves reads, so a backend may ignore it.
    """
    state_slots: Tensor | None = None
    """[sequences]: the slot that gets each sequence's recurrent state, or -1 for padding.

    A sequence starts from the state in that slot, or from zeros at position 0.
    """
    draft_depths: Tensor | None = None
    """[sequences]: above 0 for a draft token, which starts from the state of the row before it."""
    lookahead: Tensor | None = None
    """[tokens]: how many later tokens each one attends to, as an image's do in Gemma.

    They are of its own sequence and this step, and no token sees further than the next one does.
    A sequence may be shorter than its tokens, as a rank's share of one is. The first of them then
    lie before position 0, and see only what this adds.
    """
    log_sum_exp: Tensor | None = None
    """float32 [tokens, heads], to which attention writes the log of each softmax's denominator.

    With these, results over parts of a sequence can be merged. A row that sees no key gets -1e29
    or less. Sinks cannot be given too.
    """

    def recurrent(self) -> tuple[Tensor, Tensor]:
        """`state_slots` and `draft_depths`, which a model with recurrent layers is always given."""
        assert self.state_slots is not None
        assert self.draft_depths is not None
        return self.state_slots, self.draft_depths


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token's experts are chosen from its logits. Of equal scores, the first wins."""

    top_k: int
    sigmoid: bool = False
    """Scores are each logit's sigmoid, and not the softmax of all."""
    normalize: bool = True
    """The chosen scores are scaled to a sum of 1, before `factor`."""
    factor: float = 1.0
    n_group: int = 1
    """Experts form this many equal groups, each ranked by the sum of its two best scores."""
    topk_group: int = 1
    shared_expert: bool = False
    """Every token also gets the expert after the last, as its last choice and with a weight of 1.

    Only for a backend that `fuses_shared_expert`.
    """


@dataclass(frozen=True, slots=True)
class TokenGroups:
    """Tokens sorted by their experts or LoRA slots, from [tokens, k] ids. All int32."""

    starts: Tensor
    """[groups + 1]: each group's first row, then the number of rows in any group."""
    token_rows: Tensor
    """[tokens * k]: each row's token. Rows past the last group have some valid token."""
    sorted_rows: Tensor
    """[tokens, k]: the row that each id was sorted to, or -1 for an id of -1."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose a token from each row of logits. Every tensor is [rows] and on the device."""

    enabled: Tensor
    """int32. A row with 0 is skipped: nothing of it is read or written."""
    temperature: Tensor
    """float32. 0 takes the first largest logit."""
    min_p: Tensor
    """float32. Keeps the tokens that are at least this likely, relative to the likeliest."""
    top_k: Tensor
    """int32. Of those, keeps the k largest and any that tie with the last. 0 keeps all."""
    top_p: Tensor
    """float32. Of those, keeps the fewest largest, ties included, that hold this share."""
    uniform: Tensor
    """float32 in [0, 1). Picks from the kept tokens' cumulative share, in order of token id."""
