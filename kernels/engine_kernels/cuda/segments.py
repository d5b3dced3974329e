"""The segments of a sequence's keys, and how their softmax states are combined.

A segment's bounds are absolute positions. Each segment is attended to from an empty state, and the
states are folded from first to last. So it makes no difference which program took which segment.

The first eight segments have 256 keys each, the next eight 512, and so on. That gives a short
sequence several programs, and 128,000 keys only 48 partial results.
"""

import triton
import triton.language as tl

SHORTEST = tl.constexpr(256)
NO_SCORE = tl.constexpr(-1e30)
"""The maximum of an empty state. It is finite, so that two empty states can be folded."""

Planes = tuple[tl.tensor, ...]
"""A matrix whose columns are dealt in turn to one, two or four tensors."""
State = tuple[Planes, tl.tensor, tl.tensor]
"""Each row's weighted sum, its total weight, and the maximum that both are relative to.

Annotations quote such aliases, because Triton takes them for functions.
"""


@triton.jit
def segment_of(position: tl.tensor) -> tl.tensor:
    """A float's exponent and first three bits count in just this way."""
    bits = (position // SHORTEST + 8).to(tl.float32).to(tl.int32, bitcast=True)
    return (bits >> 20) - (130 << 3)


@triton.jit
def segment_start(segment: tl.tensor) -> tl.tensor:
    return (((8 + segment % 8) << (segment // 8)) - 8) * SHORTEST


@triton.jit
def empty_state(ROWS: tl.constexpr, PLANES: tl.constexpr, DIMS: tl.constexpr) -> "State":
    acc = ()  # type: Planes
    for _ in tl.static_range(PLANES):
        acc += (tl.zeros((ROWS, DIMS), tl.float32),)
    return acc, tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), NO_SCORE, tl.float32)


@triton.jit
def fold(earlier: "State", later: "State") -> "State":
    """If either state is empty, the result is exactly the other."""
    row_max = tl.maximum(earlier[2], later[2])
    old, new = tl.exp2(earlier[2] - row_max), tl.exp2(later[2] - row_max)
    PLANES: tl.constexpr = len(later[0])
    acc = ()  # type: Planes
    for plane in tl.static_range(PLANES):
        acc += (tl.fma(earlier[0][plane], old[:, None], later[0][plane] * new[:, None]),)
    return acc, tl.fma(earlier[1], old, later[1] * new), row_max


@triton.jit
def _joined(planes: "Planes") -> tl.tensor:
    if len(planes) == 4:
        x = tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
    elif len(planes) == 2:
        x = tl.interleave(planes[0], planes[1])
    else:
        x = planes[0]
    return x


@triton.jit
def sink_weight(sinks: tl.tensor, head: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """What a head's sink adds to a row's total. It is capped, so that an empty row stays finite."""
    return tl.exp2(tl.minimum(tl.load(sinks + head) * 1.4426950408889634 - row_max, 100.0))


@triton.jit
def natural_log(total: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """The log-sum-exp of a row whose total weight is relative to a maximum in base 2."""
    in_base_2 = row_max + tl.log2(tl.where(total == 0, 1.0, total))
    return tl.where(total == 0, NO_SCORE, in_base_2 * 0.6931471805599453)


@triton.jit
def normalized(state: "State") -> tl.tensor:
    """A row that saw no key is zeros."""
    return _joined(state[0]) * tl.where(state[1] == 0, 0.0, 1 / state[1])[:, None]


@triton.jit
def store_part(
    parts: tl.tensor,
    statistics: tl.tensor,
    part: tl.tensor,
    state: "State",
    valid: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> None:
    acc = _joined(state[0])
    dim = tl.arange(0, acc.shape[1])[None, :]
    tl.store(parts + (part[:, None] * HEAD_SIZE + dim), acc, valid[:, None] & (dim < HEAD_SIZE))
    tl.store(statistics + 2 * part, state[1], valid)
    tl.store(statistics + 2 * part + 1, state[2], valid)


@triton.jit(do_not_specialize=["first_row", "part_slots"])
def fold_parts(
    out: tl.tensor,
    parts: tl.tensor,
    statistics: tl.tensor,
    part_counts: tl.tensor,
    first_row: tl.tensor,
    part_slots: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    sinks: tl.tensor | None = None,
    QUERY_HEADS: tl.constexpr = 1,
    log_sum_exp: tl.tensor | None = None,
) -> None:
    """Fold one row's partial results in order. A row with only one is already in `out`."""
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(part_counts + row)
    if count == 1:
        return
    dim = tl.arange(0, DIMS)[None, :]
    state = empty_state(1, 1, DIMS)
    for base in range(0, count, 8):
        for ahead in tl.static_range(8):  # Unrolled, so that the loads do not wait for each other.
            index = base + ahead + tl.arange(0, 1)
            part, present = row * part_slots + index, index < count
            inside = present[:, None] & (dim < HEAD_SIZE)
            acc = tl.load(parts + part[:, None] * HEAD_SIZE + dim, inside, 0.0)
            total = tl.load(statistics + 2 * part, present, 0.0)
            row_max = tl.load(statistics + 2 * part + 1, present, NO_SCORE)
            state = fold(state, ((acc,), total, row_max))
    if log_sum_exp is not None:
        tl.store(log_sum_exp + first_row + row + tl.arange(0, 1), natural_log(state[1], state[2]))
    if sinks is not None:
        state = state[0], state[1] + sink_weight(sinks, row % QUERY_HEADS, state[2]), state[2]
    tl.store(out + (first_row + row) * HEAD_SIZE + dim, normalized(state), dim < HEAD_SIZE)
