"""Sending rows to their experts or adapters, and bringing the results back."""

import math

from engine_kernels.cpu.compiler import Pointer, inline
from engine_kernels.cpu.rowwise import rows_of
from engine_kernels.cpu.vectors import LANES, fma, load, splat, store


@inline
def _best(values: Pointer, count: int) -> int:
    best = 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    return best


@inline
def _keep_teams(merits: Pointer, standings: Pointer, teams: int, size: int, kept: int) -> None:
    for team in range(teams):
        first = second = -math.inf
        for i in range(team * size, (team + 1) * size):
            first, second = max(first, merits[i]), max(second, min(first, merits[i]))
        standings[team] = first + second
    for _ in range(kept):
        standings[_best(standings, teams)] = -math.inf
    for i in range(teams * size):
        if standings[i // size] > -math.inf:
            merits[i] = -math.inf


def route(
    item: int,
    rows: int,
    logits: Pointer,
    logits_stride: int,
    biased: int,
    bias: Pointer,
    choices: Pointer,
    shares: Pointer,
    room: Pointer,
    experts: int,
    top_k: int,
    sigmoid: int,
    normalize: int,
    teams: int,
    kept_teams: int,
    factor: float,
) -> None:
    for row in rows_of(item, rows):
        source, scores = logits + row * logits_stride, room + row * (2 * experts + teams)
        merits, peak, total = scores + experts, source[_best(source, experts)], 0.0
        for i in range(experts):
            scores[i] = 1 / (1 + math.exp(-source[i])) if sigmoid else math.exp(source[i] - peak)
            total += scores[i]
        for i in range(experts):
            scores[i] /= 1.0 if sigmoid else total
            merits[i] = scores[i] + (bias[i] if biased else 0.0)
        if teams > 1:
            _keep_teams(merits, merits + experts, teams, experts // teams, kept_teams)
        total = 1e-20
        for at in range(row * top_k, (row + 1) * top_k):
            choices[at] = best = _best(merits, experts)
            merits[best] = -math.inf
            total += scores[best]
        for at in range(row * top_k, (row + 1) * top_k):
            shares[at] = scores[choices[at]] * factor / (total if normalize else 1.0)


def group(
    item: int,
    choices: Pointer,
    starts: Pointer,
    sources: Pointer,
    places: Pointer,
    rows: int,
    k: int,
    count: int,
) -> None:
    """A counting sort. Each start begins as its group's end, and steps back as rows are placed."""
    for index in range(count + 1):
        starts[index] = 0
    for row in range(rows):
        sources[row], places[row] = 0, -1
        if choices[row] >= 0:
            starts[choices[row]] += 1
    for index in range(count):
        starts[index + 1] += starts[index]
    for row in range(rows - 1, -1, -1):
        if choices[row] >= 0:
            starts[choices[row]] -= 1
            places[row] = starts[choices[row]]
            sources[places[row]] = row // k


def mix(
    item: int,
    rows: int,
    x: Pointer,
    x_stride: int,
    places: Pointer,
    weighted: int,
    shares: Pointer,
    adding: int,
    y: Pointer,
    y_stride: int,
    k: int,
    width: int,
) -> None:
    for row in rows_of(item, rows):
        for column in range(0, width, LANES):
            target = y + row * y_stride + column
            sums = load(target) if adding else splat(0.0)
            for at in range(row * k, (row + 1) * k):
                if places[at] >= 0:
                    value = load(x + places[at] * x_stride + column)
                    sums = fma(value, shares[at] if weighted else 1.0, sums)
            store(target, sums)


def store_choices(
    item: int,
    rows: int,
    choices: Pointer,
    slots: Pointer,
    pages: Pointer,
    page_stride: int,
    page_size: int,
    k: int,
) -> None:
    for row in rows_of(item, rows):
        page, offset = divmod(slots[row], page_size)
        for i in range(k if page >= 0 else 0):
            pages[page * page_stride + offset * k + i] = choices[row * k + i]
