"""Every operation in plain torch: slow, and the definition that other backends are held to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.ops import Batch, Matrix, Ops, Sampling


class ReferenceOps(Ops):
    name = "reference"

    def pack(self, weight: Tensor) -> Matrix:
        return Matrix(weight.to(self.device, self.weight_dtype, copy=True), *weight.shape)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self.take(table.data, tokens)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return F.linear(x, weight.data)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def silu_mul(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, dim=1)
        return (F.silu(gate) * up).to(x.dtype)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        _, kv_heads, _, page_size, head_size = kv.shape
        heads = qkv.unflatten(1, (-1, head_size))
        cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
        a, b = heads[:, :-kv_heads].float().chunk(2, dim=-1)
        rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(qkv.dtype)
        fresh = torch.stack([rotated[:, -kv_heads:], heads[:, -kv_heads:]], dim=2)
        real = batch.slots >= 0
        slots = batch.slots[real]
        kv[slots // page_size, :, :, slots % page_size] = fresh[real].to(kv.dtype)
        return rotated[:, :-kv_heads].flatten(1)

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
        out = queries.new_zeros(queries.shape)
        starts = batch.query_starts.tolist()
        for index, length in enumerate(batch.lengths.tolist()):
            if length == 0:
                continue
            rows = slice(starts[index], starts[index + 1])
            seen = torch.arange(length, device=kv.device)
            pages = batch.pages[batch.page_starts[index] + seen // page_size]
            keys, values = kv[pages, :, :, seen % page_size].float().unbind(2)
            grouped = queries[rows].float().unflatten(1, (kv_heads, -1, head_size))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            distance = batch.positions[rows, None] - seen
            hidden = (distance < 0) | (distance >= (window or length))
            shares = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[rows] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1)
        return out

    def sample(self, logits: Tensor, how: Sampling, tokens: Tensor, logprobs: Tensor) -> None:
        for index, row in enumerate(logits.double()):
            token = int(row.argmax())
            if how.temperature[index] > 0 and row[token].isfinite():
                weights = ((row - row[token]) / how.temperature[index]).exp()
                weights = _keep_largest(weights, int(how.top_k[index]), float(how.top_p[index]))
                running = weights.cumsum(0)
                token = int((running <= how.uniform[index] * running[-1]).sum())
            tokens[index] = token
            logprobs[index] = row.log_softmax(0)[token]


def _keep_largest(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    if 0 < top_k < len(weights):
        weights = weights * (weights >= weights.topk(top_k).values[-1])
    if top_p < 1:
        ordered = weights.sort(descending=True).values
        running = ordered.cumsum(0)
        weights = weights * (weights >= ordered[(running < top_p * running[-1]).sum()])
    return weights
