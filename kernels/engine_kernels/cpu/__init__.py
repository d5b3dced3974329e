"""The CPU backend: Numba kernels with narrow weights and KV, and float32 activations."""

import torch
from torch import Tensor

from engine_kernels.cpu import routing, rowwise, sampling
from engine_kernels.cpu.launcher import ceil_div
from engine_kernels.cpu.paged import Paged
from engine_kernels.cpu.products import Products
from engine_kernels.cpu.vectors import LANES
from engine_kernels.ops import Batch, Groups, Routing, Sampling


class CpuOps(Products, Paged):
    name = "cpu"

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self._empty(len(rows), x.shape[1])
        self._for_rows(rowwise.take, y, x, x.stride(0), rows, y, x.shape[1])
        return y

    def put(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        self._for_rows(rowwise.put, rows, x, x.stride(0), rows, values, x.shape[1])

    def take_by_axis(self, table: Tensor, places: Tensor, axes: Tensor) -> Tensor:
        y = self._empty(len(places), len(axes))
        self._for_rows(rowwise.take_by_axis, y, table, places, places.stride(0), axes, y, len(axes))
        return y

    def scale(self, x: Tensor, factor: float, softcap: float = 0.0) -> None:
        self._for_rows(rowwise.scale, x, x, x.stride(0), x.shape[1], float(factor), float(softcap))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        y = self._empty(*x.shape)
        adding = (0, x, 0) if add is None else (1, add, add.stride(0))
        self._for_rows(
            rowwise.rms_norm, x, x, x.stride(0), *adding, weight, y, x.shape[1], float(eps)
        )
        return y

    def head_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self._for_rows(rowwise.head_norm, x, x, x.stride(0), weight, *weight.shape, float(eps))

    def silu_mul(self, x: Tensor) -> Tensor:
        return self._gate(x, *rowwise.SILU)

    def gelu_mul(self, x: Tensor) -> Tensor:
        return self._gate(x, *rowwise.GELU)

    def route(self, logits: Tensor, rule: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        choices, shares = self._integers(rows, rule.top_k), self._empty(rows, rule.top_k)
        room = self._empty(rows, 2 * experts + rule.teams)
        self._for_rows(
            routing.route,
            logits,
            *(logits, logits.stride(0), int(bias is not None), logits if bias is None else bias),
            *(choices, shares, room, experts, rule.top_k, int(rule.sigmoid), int(rule.normalize)),
            *(rule.teams, rule.kept_teams, float(rule.factor)),
        )
        return choices, shares

    def group(self, choices: Tensor, count: int) -> Groups:
        tokens, k = choices.shape
        starts, sources = self._integers(1, count + 1)[0], self._integers(1, tokens * k)[0]
        places = self._integers(tokens, k)
        self._launch(routing.group, 1, choices, starts, sources, places, tokens * k, k, count)
        return Groups(starts, sources, places)

    def mix(
        self, x: Tensor, groups: Groups, shares: Tensor | None, into: Tensor | None = None
    ) -> Tensor:
        (tokens, k), width = groups.places.shape, x.shape[1]
        y = self._empty(tokens, width) if into is None else into
        self._for_rows(
            routing.mix,
            y,
            *(
                x,
                x.stride(0),
                groups.places,
                int(shares is not None),
                x if shares is None else shares,
            ),
            *(int(into is not None), y, y.stride(0), k, width),
        )
        return y

    def store_choices(self, choices: Tensor, pages: Tensor, batch: Batch) -> None:
        where = batch.slots, pages, pages.stride(0), pages.shape[1], pages.shape[2]
        self._for_rows(routing.store_choices, choices, choices, *where)

    def sample(self, logits: Tensor, how: Sampling, tokens: Tensor, logprobs: Tensor) -> None:
        rows, vocabulary = logits.shape
        room = self._empty(rows, ceil_div(vocabulary, LANES) * LANES)
        self._launch(
            sampling.sample,
            rows,
            *(logits, logits.stride(0), how.temperature, how.top_k, how.top_p, how.uniform),
            *(tokens, logprobs, room, vocabulary, room.shape[1]),
        )

    def _gate(self, x: Tensor, linear: float, cubic: float) -> Tensor:
        y = self._empty(x.shape[0], x.shape[1] // 2)
        self._for_rows(rowwise.gate, x, x, x.stride(0), y, y.shape[1], linear, cubic)
        return y

    def _integers(self, rows: int, columns: int) -> Tensor:
        return self._empty(rows, columns).view(torch.int32)
