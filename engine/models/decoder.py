"""The Llama decoder, written once for every backend."""

import torch
from torch import Tensor

from engine.models.architecture import Architecture
from engine.models.checkpoint import Checkpoint
from engine.models.layout import PageLayout, Region
from engine_kernels.ops import Batch, Ops
from engine_kernels.weights import Matrix


class Layer:
    def __init__(self, shape: Architecture, ops: Ops, checkpoint: Checkpoint, prefix: str) -> None:
        hidden, inner = shape.hidden_size, shape.intermediate_size
        queries = shape.num_attention_heads * shape.head_dim
        keys = shape.num_key_value_heads * shape.head_dim

        def matrix(inputs: int, module: str, **outputs: int) -> Matrix:
            """Projections of the same input, joined so that one product serves them all."""
            names = {f"{prefix}.{module}.{n}_proj.weight": count for n, count in outputs.items()}
            return ops.pack(torch.cat([checkpoint.take(n, c, inputs) for n, c in names.items()]))

        self.attention_norm = _scales(ops, checkpoint, f"{prefix}.input_layernorm", hidden)
        self.qkv = matrix(hidden, "self_attn", q=queries, k=keys, v=keys)
        self.out = matrix(queries, "self_attn", o=hidden)
        self.mlp_norm = _scales(ops, checkpoint, f"{prefix}.post_attention_layernorm", hidden)
        self.gate_up = matrix(hidden, "mlp", gate=inner, up=inner)
        self.down = matrix(inner, "mlp", down=hidden)


class Decoder:
    def __init__(self, shape: Architecture, ops: Ops, checkpoint: Checkpoint, context: int) -> None:
        self.shape = shape
        self._ops = ops
        size = shape.vocab_size, shape.hidden_size
        self._embedding = self._head = ops.pack(checkpoint.take("model.embed_tokens.weight", *size))
        if "lm_head.weight" in checkpoint or not shape.tie_word_embeddings:
            self._head = ops.pack(checkpoint.take("lm_head.weight", *size))
        self._layers = [
            Layer(shape, ops, checkpoint, f"model.layers.{index}")
            for index in range(shape.num_hidden_layers)
        ]
        self._norm = _scales(ops, checkpoint, "model.norm", shape.hidden_size)
        self._rope = shape.rope.table(context, shape.head_dim).to(ops.device)

    def layout(self, page_size: int) -> PageLayout:
        block = self.shape.num_key_value_heads, 2, page_size, self.shape.head_dim
        names = (f"kv{index}" for index in range(len(self._layers)))
        return PageLayout(tuple(Region(name, self._ops.kv_dtype, block) for name in names))

    def forward(self, tokens: Tensor, batch: Batch, wanted: Tensor, kv: list[Tensor]) -> Tensor:
        """Write the KV of all `tokens`, and return the final state of the `wanted` rows."""
        ops, eps, scale = self._ops, self.shape.rms_norm_eps, self.shape.head_dim**-0.5
        stream, update = ops.embed(self._embedding, tokens), None
        for layer, pages in zip(self._layers, kv, strict=True):
            x = ops.rms_norm(stream, layer.attention_norm, eps, add=update)
            x = ops.rope_and_store(ops.linear(x, layer.qkv), self._rope, pages, batch)
            x = ops.attention(x, pages, batch, scale)
            if layer is self._layers[-1]:  # the other rows have now given all their KV
                x, stream = ops.take(x, wanted), ops.take(stream, wanted)
            x = ops.rms_norm(stream, layer.mlp_norm, eps, add=ops.linear(x, layer.out))
            update = ops.linear(ops.silu_mul(ops.linear(x, layer.gate_up)), layer.down)
        return ops.rms_norm(stream, self._norm, eps, add=update)

    def logits(self, states: Tensor) -> Tensor:
        return self._ops.linear(states, self._head)


def _scales(ops: Ops, checkpoint: Checkpoint, module: str, size: int) -> Tensor:
    return checkpoint.take(f"{module}.weight", size).to(ops.device, torch.float32, copy=True)
