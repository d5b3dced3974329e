"""Choosing experts, sorting rows by them, and mixing the results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.rowwise import COLUMNS_PER_PROGRAM, row_and_columns
from engine_kernels.cuda.tiling import ceil_div, power_of_two
from engine_kernels.ops import Batch, Groups, Routing


def route(logits: Tensor, rule: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    choices = logits.new_empty((tokens, rule.top_k), dtype=torch.int32)
    shares = torch.empty_like(choices, dtype=torch.float32)
    _route[(tokens,)](
        choices,
        shares,
        logits,
        bias,
        logits.stride(0),
        float(rule.factor),
        K=rule.top_k,
        SIGMOID=rule.sigmoid,
        NORMALIZE=rule.normalize,
        TEAMS=rule.teams,
        KEPT_TEAMS=rule.kept_teams,
        TEAM_SIZE=experts // rule.teams,
        TEAM_LANES=power_of_two(rule.teams),
        MEMBER_LANES=power_of_two(experts // rule.teams),
        CHOICE_LANES=power_of_two(rule.top_k),
        num_warps=1,  # No reduction then needs a barrier.
        enable_fp_fusion=True,
    )
    return choices, shares


@triton.jit(do_not_specialize=["logits", "bias", "row_stride"])
def _route(
    choices: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor | None,
    row_stride: tl.tensor,
    factor: tl.tensor,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TEAMS: tl.constexpr,
    KEPT_TEAMS: tl.constexpr,
    TEAM_SIZE: tl.constexpr,
    TEAM_LANES: tl.constexpr,
    MEMBER_LANES: tl.constexpr,
    CHOICE_LANES: tl.constexpr,
) -> None:
    """One token, with its experts laid out as [teams, members]."""
    token = tl.program_id(0).to(tl.int64)
    team, member = tl.arange(0, TEAM_LANES)[:, None], tl.arange(0, MEMBER_LANES)[None, :]
    expert, free = team * TEAM_SIZE + member, (team < TEAMS) & (member < TEAM_SIZE)
    x = tl.load(logits + token * row_stride + expert, free, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, free)
    merits = tl.where(free & (merits == merits), merits, -float("inf"))
    if TEAMS > 1:
        merits = tl.where(_team_ranks(merits, member) < KEPT_TEAMS, merits, -float("inf"))

    rank = tl.arange(0, CHOICE_LANES)
    chosen, weights = tl.zeros_like(rank), tl.zeros((CHOICE_LANES,), tl.float32)
    for turn in range(K):
        best = tl.min(tl.where(free & (merits == tl.max(merits)), expert, TEAMS * TEAM_SIZE))
        taken = free & (expert == best)
        chosen = tl.where(rank == turn, best, chosen)
        weights = tl.where(rank == turn, tl.sum(tl.where(taken, scores, 0.0)), weights)
        free, merits = free & ~taken, tl.where(taken, -float("inf"), merits)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(choices + token * K + rank, chosen, rank < K)
    tl.store(shares + token * K + rank, weights * factor, rank < K)


@triton.jit
def _team_ranks(merits: tl.tensor, member: tl.tensor) -> tl.tensor:
    """How many teams come before each, by the sum of their two best merits."""
    best = tl.max(merits, 1)
    leader = tl.min(tl.where(merits == best[:, None], member, merits.shape[1]), 1)
    worth = best + tl.max(tl.where(member == leader[:, None], -float("inf"), merits), 1)
    team = tl.arange(0, merits.shape[0])
    ours, theirs = worth[:, None], worth[None, :]
    before = (theirs > ours) | ((theirs == ours) & (team[None, :] < team[:, None]))
    return tl.sum(before.to(tl.int32), 1)[:, None]


def group(choices: Tensor, count: int) -> Groups:
    total = choices.numel()
    groups = Groups(
        choices.new_empty(count + 1), choices.new_empty(total), choices.new_empty(choices.shape)
    )
    _group[(count + 1,)](
        groups.starts,
        groups.sources,
        groups.places,
        choices,
        total,
        K=choices.shape[1],
        BLOCK=2048,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return groups


@triton.jit(do_not_specialize=["choices", "total"])
def _group(
    starts: tl.tensor,
    sources: tl.tensor,
    places: tl.tensor,
    choices: tl.tensor,
    total: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Place one group's choices. The last program takes those of no group.

    Every program reads all the choices, from the cache, so none has to wait for another.
    """
    ours, none = tl.program_id(0), tl.num_programs(0) - 1
    earlier = tl.zeros((BLOCK,), tl.int32)
    for base in range(0, total, BLOCK):
        index = base + tl.arange(0, BLOCK)
        chosen = tl.load(choices + index, index < total, -1)
        earlier += ((chosen >= 0) & (chosen < ours)).to(tl.int32)
    row = tl.sum(earlier)
    tl.store(starts + ours, row)
    for base in range(0, total, BLOCK):
        index = base + tl.arange(0, BLOCK)
        chosen = tl.load(choices + index, index < total, -1)
        found = (index < total) & (tl.where(chosen < 0, none, chosen) == ours)
        place = row + tl.cumsum(found.to(tl.int32), 0) - 1
        tl.store(sources + place, index // K, found)
        tl.store(places + index, tl.where(ours == none, -1, place), found)
        row += tl.sum(found.to(tl.int32))


def mix(x: Tensor, groups: Groups, shares: Tensor | None, into: Tensor | None) -> Tensor:
    (tokens, k), width = groups.places.shape, x.shape[1]
    out = x.new_empty(tokens, width) if into is None else into
    _mix[(tokens * ceil_div(width, COLUMNS_PER_PROGRAM),)](
        out,
        x,
        groups.places,
        shares,
        out.stride(0),
        x.stride(0),
        ADDING=into is not None,
        K=k,
        WIDTH=width,
        BLOCK=COLUMNS_PER_PROGRAM,
        enable_fp_fusion=True,
    )
    return out


@triton.jit(do_not_specialize=["places", "shares"])
def _mix(
    out: tl.tensor,
    x: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor | None,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    ADDING: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = row_and_columns(WIDTH, BLOCK)
    total, last = tl.zeros((BLOCK,), tl.float32), -1
    for choice in tl.static_range(K):
        place = tl.load(places + token * K + choice)
        inside = columns < tl.where(place < 0, 0, WIDTH)
        row = tl.load(x + place.to(tl.int64) * x_stride + columns, inside, 0.0)
        share = 1.0 if shares is None else tl.load(shares + token * K + choice)
        total += row.to(tl.float32) * share
        last = tl.maximum(last, place)
    inside = columns < WIDTH
    if ADDING:
        inside = columns < tl.where(last < 0, 0, WIDTH)  # A token with no adapter moves nothing.
        total += tl.load(out + token * out_stride + columns, inside).to(tl.float32)
    tl.store(out + token * out_stride + columns, total, inside)


def store_choices(choices: Tensor, pages: Tensor, batch: Batch) -> None:
    total, block = choices.numel(), 256
    _store_choices[(ceil_div(total, block),)](
        pages,
        choices,
        batch.slots,
        total,
        pages.stride(0),
        choices.stride(0),
        K=choices.shape[1],
        PAGE_SIZE=pages.shape[1],
        BLOCK=block,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["pages", "choices", "slots", "total", "row_stride"])
def _store_choices(
    pages: tl.tensor,
    choices: tl.tensor,
    slots: tl.tensor,
    total: tl.tensor,
    page_stride: tl.tensor,
    row_stride: tl.tensor,
    K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, rank = index // K, index % K
    slot = tl.load(slots + token, index < total, -1)
    chosen = tl.load(choices + token * row_stride + rank, slot >= 0)
    page = pages + (slot // PAGE_SIZE).to(tl.int64) * page_stride
    tl.store(page + slot % PAGE_SIZE * K + rank, chosen.to(tl.int16), slot >= 0)
