"""The CPU backend: Numba kernels with 16-bit weights and KV, and float32 arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engine_kernels.cpu import attention, linear, rowwise, sampling
from engine_kernels.cpu.memory import ActivationPool, Slabs
from engine_kernels.cpu.team import Operand, Team, encode
from engine_kernels.cpu.vectors import LANES
from engine_kernels.ops import Batch, Matrix, Ops, Sampling

_BLOCK_BYTES = 256 << 10  # a block of input rows stays in the second-level cache
_ITEM_WORK = 1 << 23  # multiply-adds: enough to hide taking an item, few enough to share evenly


class CpuOps(Ops):
    name = "cpu"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, threads: int | None = None
    ) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32
        self.kv_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        self._team = Team(threads or torch.get_num_threads())
        self._weights = Slabs()
        self._empty = ActivationPool().empty
        self._recording: list[bytes] | None = None

    @contextmanager
    def record(self) -> Iterator[list[bytes]]:
        """Collect the launches made in a block instead of running them."""
        outer, self._recording = self._recording, []
        try:
            yield self._recording
        finally:
            self._recording = outer

    @contextmanager
    def deferred(self) -> Iterator[None]:
        with self.record() as launches:
            yield
        self.run(b"".join(launches))

    def run(self, launches: bytes) -> None:
        if self._recording is None:
            self._team.run(launches)
        else:
            self._recording.append(launches)

    def pack(self, weight: Tensor) -> Matrix:
        outputs, inputs = weight.shape
        shape = _ceil_div(outputs, linear.PANEL), inputs, linear.PANEL
        buffer = self._weights.take(shape[0] * inputs * linear.PANEL * self.weight_dtype.itemsize)
        panels = torch.from_numpy(buffer).view(self.weight_dtype).view(shape)
        weight, paired = (
            weight.to(self.weight_dtype).contiguous(),
            self.weight_dtype == torch.bfloat16,
        )
        self._launch(linear.pack, len(panels), weight, panels, outputs, inputs, int(paired))
        return Matrix(panels, outputs, inputs)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        y = self._empty(len(tokens), table.inputs)
        self._launch(linear.embed, len(tokens), table.data, tokens, y, table.inputs)
        return y

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self._empty(len(rows), x.shape[1])
        self._for_rows(rowwise.take, y, x, x.stride(0), rows, y, x.shape[1])
        return y

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        rows, inputs, panels = x.shape[0], weight.inputs, weight.data.shape[0]
        y = self._empty(rows, panels * linear.PANEL)
        blocks = _ceil_div(4 * rows * inputs, _BLOCK_BYTES) or 1
        block_rows = _ceil_div(rows, blocks * linear.ROWS) * linear.ROWS or 1
        affordable = _ITEM_WORK // (block_rows * inputs * linear.PANEL)
        run = max(1, min(affordable, _ceil_div(panels, 3 * self._team.threads)))
        if rows == 1:
            run += -run % linear.ABREAST
        items = _ceil_div(rows, block_rows) * _ceil_div(panels, run)
        operands = x, x.stride(0), weight.data, y, rows, inputs, panels, block_rows, run
        self._launch(linear.linear, items, *operands)
        return y if y.shape[1] == weight.outputs else y[:, : weight.outputs]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        y = self._empty(*x.shape)
        adding = (0, x, 0) if add is None else (1, add, add.stride(0))
        self._for_rows(
            rowwise.rms_norm, x, x, x.stride(0), *adding, weight, y, x.shape[1], float(eps)
        )
        return y

    def silu_mul(self, x: Tensor) -> Tensor:
        y = self._empty(x.shape[0], x.shape[1] // 2)
        self._for_rows(rowwise.silu_mul, x, x, x.stride(0), y, y.shape[1])
        return y

    def rope_and_store(self, qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        _, kv_heads, _, page_size, head_size = kv.shape
        heads = qkv.shape[1] // head_size - 2 * kv_heads
        where = batch.positions, batch.slots, kv, kv.stride(0)
        shape = heads, kv_heads, page_size, head_size
        self._for_rows(rowwise.rope_and_store, qkv, qkv, qkv.stride(0), rope, *where, *shape)
        return qkv[:, : heads * head_size]

    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
    ) -> Tensor:
        _, kv_heads, _, page_size, head_size = kv.shape
        group = queries.shape[1] // (kv_heads * head_size)
        if group > attention.MAX_ROWS or head_size > attention.MAX_HEAD_SIZE:
            raise ValueError(f"no CPU kernel for {group} heads of size {head_size} to a KV head")
        out = self._empty(*queries.shape)
        tiles = _ceil_div(batch.longest_query, attention.MAX_ROWS // group)
        items = kv_heads * (batch.decodes + (batch.lengths.shape[0] - batch.decodes) * tiles)
        self._launch(
            attention.attention,
            items,
            *(queries, queries.stride(0), kv, kv.stride(0)),
            *(batch.query_starts, batch.lengths, batch.page_starts, batch.pages, out),
            *(batch.decodes, tiles, kv_heads, group, page_size, head_size),
            *(window, float(scale), float(softcap)),
        )
        return out

    def sample(self, logits: Tensor, how: Sampling, tokens: Tensor, logprobs: Tensor) -> None:
        rows, vocabulary = logits.shape
        room = self._empty(rows, _ceil_div(vocabulary, LANES) * LANES)
        self._launch(
            sampling.sample,
            rows,
            *(logits, logits.stride(0), how.temperature, how.top_k, how.top_p, how.uniform),
            *(tokens, logprobs, room, vocabulary, room.shape[1]),
        )

    def _launch(self, kernel: Callable[..., None], items: int, *operands: Operand) -> None:
        self.run(encode(kernel, items, operands))

    def _for_rows(self, kernel: Callable[..., None], of: Tensor, *operands: Operand) -> None:
        rows = of.shape[0]
        self._launch(kernel, _ceil_div(rows, rowwise.ROWS_PER_ITEM), rows, *operands)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
