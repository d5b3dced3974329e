"""Every operation in plain torch: slow, and the definition that other backends are held to."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.metadata import Batch, Routing, TokenGroups
from engine_kernels.ops import Activation, Gate, Ops
from engine_kernels.reference import encoder, recurrent, sparse, step
from engine_kernels.reference.kv import decode, encode, hadamard_transform
from engine_kernels.weights import LoRAStacks, Matrix, Weight, dequantize


class ReferenceOps(Ops):
    name = "reference"

    causal_conv = staticmethod(recurrent.causal_conv)
    gated_delta_rule = staticmethod(recurrent.gated_delta_rule)
    selective_scan = staticmethod(recurrent.selective_scan)
    layer_norm = staticmethod(sparse.layer_norm)
    add_layer_norm = staticmethod(encoder.add_layer_norm)
    activate = staticmethod(encoder.activate)
    bidirectional_attention = staticmethod(encoder.bidirectional_attention)
    select_slots = staticmethod(sparse.select_slots)
    sparse_latent_attention = staticmethod(sparse.sparse_latent_attention)
    prepare_inputs = staticmethod(step.prepare_inputs)
    process_logits = staticmethod(step.process_logits)
    sample = staticmethod(step.sample)
    top_logprobs = staticmethod(step.top_logprobs)
    commit_tokens = staticmethod(step.commit_tokens)

    def pack(self, weight: Weight) -> Matrix:
        data = dequantize(weight).to(self.device, self.weight_dtype, copy=True)
        return Matrix(data, *weight.shape)

    def stack(self, weights: Sequence[Weight]) -> Matrix:
        data = torch.stack([dequantize(weight) for weight in weights])
        return Matrix(data.to(self.device, self.weight_dtype), data.shape[1], data.shape[2])

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self.take(table.data, tokens)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.data, bias)

    def grouped_linear(self, x: Tensor, stack: Matrix, groups: TokenGroups) -> Tensor:
        y, starts = x.new_zeros(len(x), stack.outputs), groups.starts.tolist()
        for weight, start, end in zip(stack.data, starts, starts[1:], strict=False):
            y[start:end] = F.linear(x[start:end], weight)
        return y

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        heads = x.unflatten(1, (-1, stack.inputs))
        return torch.einsum("thi,hoi->tho", heads, stack.data).flatten(1).contiguous()

    def gated_linear(
        self: Ops, x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation
    ) -> Tensor:
        y = self.linear(x, weight, bias)
        return self.silu_mul(y) if activation == "silu" else self.gelu_mul(y)

    def gated_experts(
        self: Ops, x: Tensor, stack: Matrix, groups: TokenGroups, activation: Activation
    ) -> Tensor:
        y = self.grouped_linear(self.take(x, groups.token_rows), stack, groups)
        return self.silu_mul(y) if activation == "silu" else self.gelu_mul(y)

    def linear_for_norm(self: Ops, x: Tensor, weight: Matrix) -> Tensor:
        return self.linear(x, weight)

    def take(self: Ops, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def put(self: Ops, x: Tensor, rows: Tensor, values: Tensor) -> None:
        x[rows] = values

    def gather_mrope(self: Ops, table: Tensor, positions: Tensor, axes: Tensor) -> Tensor:
        return table.gather(0, positions.index_select(1, axes).long())

    def scale(self, x: Tensor, factor: float, softcap: float = 0.0) -> None:
        if softcap:
            x.copy_((x.float() * (factor / softcap)).tanh_().mul_(softcap))
        else:
            x *= factor

    def add(self: Ops, x: Tensor, other: Tensor) -> None:
        x += other

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def head_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        heads = x[:, : weight.numel()].unflatten(1, weight.shape)
        heads.copy_(F.rms_norm(heads.float(), weight.shape[1:], eps=eps) * weight)

    def silu_mul(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, dim=1)
        return (F.silu(gate) * up).to(x.dtype)

    def gelu_mul(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, dim=1)
        return (F.gelu(gate, approximate="tanh") * up).to(x.dtype)

    def clamped_swiglu(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        gate, up = x.float().clamp(max=limit).chunk(2, dim=1)
        return (gate * torch.sigmoid(alpha * gate) * (up.clamp(min=-limit) + 1)).to(x.dtype)

    def multiply(self, x: Tensor, gate: Tensor, activation: Gate) -> Tensor:
        gate = gate.float()
        if activation == "gelu_pytorch_tanh":
            gate = F.gelu(gate, approximate="tanh")
        elif activation != "identity":
            gate = getattr(F, activation)(gate)
        return (x * gate).to(x.dtype)

    def route(self, logits: Tensor, config: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if config.sigmoid else logits.float().softmax(1)
        ranked = scores if bias is None else scores + bias
        if config.n_group > 1:
            grouped = ranked.unflatten(1, (config.n_group, -1))
            kept = _best(grouped.topk(2).values.sum(2), config.topk_group)
            out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, kept, False)
            ranked = grouped.masked_fill(out[..., None], -torch.inf).flatten(1)
        topk_ids = _best(ranked, config.top_k)
        topk_weights = scores.gather(1, topk_ids)
        if config.normalize:
            topk_weights /= topk_weights.sum(1, keepdim=True) + 1e-20
        topk_weights = topk_weights * config.factor
        if config.shared_expert:
            topk_ids = F.pad(topk_ids, (0, 1), value=logits.shape[1])
            topk_weights = F.pad(topk_weights, (0, 1), value=1)
        return topk_ids.int().contiguous(), topk_weights

    def group(self, topk_ids: Tensor, count: int) -> TokenGroups:
        flat = topk_ids.flatten()
        chosen, order = flat.masked_fill(flat < 0, count).sort(stable=True)
        starts = torch.searchsorted(chosen, torch.arange(count + 1, device=chosen.device))
        sorted_rows = order.argsort().view(topk_ids.shape).masked_fill(topk_ids < 0, -1)
        return TokenGroups(starts.int(), (order // topk_ids.shape[1]).int(), sorted_rows.int())

    def add_grouped_bias(self, x: Tensor, biases: Tensor, groups: TokenGroups) -> None:
        rows = biases.repeat_interleave(groups.starts.diff(), dim=0)
        x[: len(rows)] += rows

    def combine(
        self, x: Tensor, groups: TokenGroups, weights: Tensor | None, into: Tensor | None = None
    ) -> Tensor:
        rows = x[groups.sorted_rows].float().masked_fill(groups.sorted_rows[..., None] < 0, 0)
        total = (rows if weights is None else rows * weights[..., None]).sum(1)
        return total.to(x.dtype) if into is None else into.copy_(into + total)

    def store_routing(self, topk_ids: Tensor, pages: Tensor, batch: Batch) -> None:
        _store(pages, batch, topk_ids)

    def add_lora(self: Ops, x: Tensor, y: Tensor, stacks: LoRAStacks, groups: TokenGroups) -> None:
        shrunk = self.grouped_linear(self.take(x, groups.token_rows), stacks.lora_a, groups)
        for lora_b, ranks, outputs in stacks.slices.values():
            expanded = self.grouped_linear(shrunk[:, ranks], lora_b, groups)
            self.combine(expanded, groups, None, y[:, outputs])

    def rope_and_store(self, qkv: Tensor, rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        kv_heads = kv.shape[1]
        heads = qkv.unflatten(1, (-1, self.head_size(kv)))
        rotated = _rotate(heads[:, : heads.shape[1] - kv_heads], rope[batch.positions])
        if self.kv_format:
            rotated = hadamard_transform(rotated)
        if not kv_heads:
            return rotated.flatten(1).to(qkv.dtype)
        fresh = torch.stack([rotated[:, -kv_heads:], heads[:, -kv_heads:]], dim=2)
        _store(kv.movedim(3, 1), batch, encode(fresh, self.kv_format) if self.kv_format else fresh)
        return rotated[:, :-kv_heads].flatten(1).to(qkv.dtype)

    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_zeros(queries.shape)
        for rows, slots, distance in _sequences(kv.movedim(3, 1), batch):
            slots = decode(slots, self.kv_format) if self.kv_format else slots.float()
            keys, values = slots.unbind(2)
            grouped = queries[rows].float().unflatten(1, (keys.shape[1], -1, keys.shape[2]))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            hidden = _is_later(distance, rows, batch) | (distance >= (window or len(keys)))
            scores = scores.masked_fill(hidden, -torch.inf)
            if sinks is not None:
                column = sinks.view(*scores.shape[:2], 1, 1).expand_as(scores[..., :1])
                scores = torch.cat([scores, column], dim=-1)
            probs = _softmax(scores, rows, batch)[..., : len(keys)]
            out[rows] = torch.einsum("hgqk,khd->qhgd", probs, values).flatten(1)
        return out

    def rope_and_store_latent(
        self, queries: Tensor, latent: Tensor, key: Tensor, rope: Tensor, kv: Tensor, batch: Batch
    ) -> Tensor:
        angles = rope[batch.positions]
        _store(kv, batch, torch.cat([latent, _rotate(key[:, None], angles)[:, 0]], dim=1))
        return _rotate(queries.unflatten(1, (-1, rope.shape[1])), angles).flatten(1)

    def latent_attention(
        self, queries: Tensor, rotated: Tensor, kv: Tensor, batch: Batch, heads: int, scale: float
    ) -> Tensor:
        out, width = queries.new_zeros(queries.shape), queries.shape[1] // heads
        whole = torch.cat([part.unflatten(1, (heads, -1)) for part in (queries, rotated)], dim=2)
        for rows, slots, distance in _sequences(kv, batch):
            scores = torch.einsum("qhd,kd->hqk", whole[rows].float(), slots.float()) * scale
            scores = scores.masked_fill(_is_later(distance, rows, batch), -torch.inf)
            probs = _softmax(scores, rows, batch)
            out[rows] = torch.einsum("hqk,kd->qhd", probs, slots[:, :width].float()).flatten(1)
        return out


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def _is_later(distance: Tensor, rows: slice, batch: Batch) -> Tensor:
    return distance < (0 if batch.lookahead is None else -batch.lookahead[rows, None])


def _softmax(scores: Tensor, rows: slice, batch: Batch) -> Tensor:
    """Of [heads..., rows, keys]. A row that sees no key gives zeros."""
    log_sum_exp = scores.logsumexp(-1, keepdim=True)
    if batch.log_sum_exp is not None:
        batch.log_sum_exp[rows] = log_sum_exp.flatten(0, -3)[..., 0].T
    return scores.softmax(-1).masked_fill(log_sum_exp == -torch.inf, 0)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    half = angles.shape[1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    a, b, rest = heads.float().tensor_split([half, 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(heads.dtype)


def _store(pages: Tensor, batch: Batch, values: Tensor) -> None:
    """`pages` are [pages, page_size, ...]."""
    real, page_size = batch.slots >= 0, pages.shape[1]
    slots = batch.slots[real]
    pages[slots // page_size, slots % page_size] = values[real].to(pages.dtype)


def _sequences(pages: Tensor, batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each sequence's rows, the contents of its slots, and how far each slot is behind each row."""
    starts, page_size = batch.query_starts.tolist(), pages.shape[1]
    if batch.log_sum_exp is not None:
        batch.log_sum_exp.fill_(-torch.inf)  # which stays for padding
    for index, length in enumerate(batch.lengths.tolist()):
        if length:
            rows = slice(*starts[index : index + 2])
            positions = torch.arange(length, device=pages.device)
            numbers = batch.pages[batch.page_starts[index] + positions // page_size]
            own = torch.arange(length + rows.start - rows.stop, length, device=pages.device)
            distance = own[:, None] - positions
            yield rows, pages[numbers, positions % page_size], distance
