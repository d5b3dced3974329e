"""Gemma 4's forward pass, and its per-layer embeddings."""

from functools import partial

import torch
from torch import Tensor

from engine.models.architecture import Architecture, Gemma4Config
from engine.models.decoder import Decoder
from engine.models.gemma4.attention import kv_source
from engine.models.gemma4.layer import Gemma4Layer
from engine.models.linear import Linear
from engine.models.model import ModelInputs, Regions
from engine.models.weight_loader import WeightLoader, WeightSource
from engine_kernels.metadata import TokenGroups


class Gemma4Decoder(Decoder):
    """The first pipeline stage computes every layer's input, and each stage passes them on."""

    _layers: list[Gemma4Layer]

    def forward(self, inputs: ModelInputs, regions: Regions) -> Tensor:
        ops, shard, loras = self._ops, self._shard, None
        residual, per_layer = self._first_hidden_states(inputs), None
        if inputs.lora_slots is not None:
            loras = ops.group(inputs.lora_slots, self._adapter_slots)
        if self._per_layer:
            per_layer = self._per_layer(residual, inputs, loras)
        elif self._per_layer_width:
            per_layer = shard.receive(len(residual), self._per_layer_width)
        ropes = self.rope_inputs(inputs)
        for layer in self._layers:
            self._show(layer.index, residual, None)
            rope = ropes[layer.windowed]
            attended = layer.attend(residual, regions, rope, loras)
            residual = layer.feed_forward(residual, attended, per_layer, regions, rope.batch, loras)
        if shard.is_last_stage:
            self._show(self.arch.num_hidden_layers, residual, None)
            states = ops.take(residual, inputs.logits_indices)
            return ops.rms_norm(states, self._norm, self.arch.rms_norm_eps)
        shard.send(residual, None)
        if per_layer is not None:
            shard.send(per_layer, None)
        return residual

    def _load_layers(self, loader: WeightLoader) -> list[Gemma4Layer]:
        arch, config, count = self.arch, self.arch.gemma4, self.arch.num_hidden_layers
        assert config
        self._per_layer_width, self._per_layer = count * config.hidden_size_per_layer_input, None
        if self._per_layer_width and self._shard.is_first_stage:
            self._per_layer = _PerLayerEmbeddings(arch, config, loader)
        sharing = range(count - config.num_kv_shared_layers, count)
        first_read = min((kv_source(arch, config, index) for index in sharing), default=count - 1)
        indices = self._shard.layers(count, together=count - first_read)
        return [Gemma4Layer(arch, config, loader, index) for index in indices]


class _PerLayerEmbeddings:
    """A small input for each layer: a row of a second table, plus a projection of the embedding."""

    def __init__(self, arch: Architecture, config: Gemma4Config, loader: WeightLoader) -> None:
        self._ops, self._shard, self._pad = loader.ops, loader.shard, config.pad_token_id
        count, size = arch.num_hidden_layers, config.hidden_size_per_layer_input
        self._vocab = vocab = loader.shard.vocab(config.vocab_size_per_layer_input)
        table = f"{arch.prefix}embed_tokens_per_layer"
        self._table = loader.matrix(table, vocab.total, count * size, vocab.span)
        outputs = {f"{arch.prefix}per_layer_model_projection": count * size}
        self._projection = Linear(loader, arch.hidden_size, outputs)
        # The projection is divided by the root of hidden_size, and the sum by that of 2.
        self._eps, self._table_scale = arch.rms_norm_eps * arch.hidden_size, (size / 2) ** 0.5

        def read_norms(source: WeightSource) -> Tensor:
            norm = source.checkpoint.take(f"{arch.prefix}per_layer_projection_norm.weight", size)
            return (norm.to(self._ops.device, torch.float32) * 0.5**0.5).repeat(count, 1)

        self._norms = loader.load(read_norms)

    def __call__(self, embedded: Tensor, inputs: ModelInputs, loras: TokenGroups | None) -> Tensor:
        """[tokens, layers * size]"""
        ops, tokens = self._ops, inputs.tokens
        if inputs.inputs_embeds:
            tokens = torch.empty_like(tokens)
            pad = partial(self._pad_rows, tokens)  # which keeps them alive for a deferred `embed`
            ops.call_in_order(pad, inputs.tokens, inputs.inputs_embeds[0])
        rows = self._shard.embed(ops, self._table, self._vocab, tokens)
        ops.scale(rows, self._table_scale)
        projected = self._projection(embedded, loras)
        ops.head_norm(projected, self._norms, self._eps)
        ops.add(projected, rows)
        return projected

    def _pad_rows(self, out: Tensor, tokens: Tensor, rows: Tensor) -> None:
        out.copy_(tokens).index_fill_(0, rows.long(), self._pad)
