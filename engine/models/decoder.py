"""The native decoder. It serves every model family, on every kernel backend."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models import identity
from engine.models.architecture import Architecture
from engine.models.decoder_layer import DecoderLayer
from engine.models.layout import PageLayout, Region
from engine.models.mixer import RopeTable
from engine.models.model import Model, ModelInputs, Regions
from engine.models.rope import Rope
from engine.models.weight_loader import WeightLoader
from engine.protocol.model_info import ShortRope

_UNUSED_BYTES = 4096


class Decoder(Model):
    """`head` is the output module's name and size. Without one, the head is the tied embedding."""

    reads_regions_in_turn = True
    on_layer_input: Callable[[int, Tensor, Tensor | None], None] | None = None
    """Gets each layer's index, residual and hidden, and then the last layer's results likewise."""

    def __init__(
        self,
        arch: Architecture,
        loader: WeightLoader,
        context: int,
        head: tuple[str, int] | None,
        adapter_slots: int = 0,
    ) -> None:
        self.arch, self._ops, self._adapter_slots = arch, loader.ops, adapter_slots
        self.vocab_size, self.hidden_size = arch.vocab_size, arch.hidden_size
        self.identity = {"architecture": identity.of_struct(_for_long(arch))}
        ropes = [rope for rope, _ in arch.ropes()]
        self.short_rope = _short_rope(ropes, context)
        self.uses_mrope = bool(arch.rope.mrope_section)
        self.is_classifier = head is not None and head[0] == "score"
        loader.shard.check(arch)
        self._shard, self._vocab = loader.shard, loader.shard.vocab(arch.vocab_size)
        self._load_embeddings(loader, head)
        self._layers = self._load_layers(loader)
        self._last_layer = self._layers[-1] if self._shard.is_last_stage else None
        self.computes_logits = self._shard.is_last_stage
        norm = f"{arch.prefix}{arch.names.final_norm}.weight"
        self._norm = loader.vector(norm, arch.hidden_size, arch.norm_offset)
        self.rope_tables = [self._rope_table(*each, context) for each in arch.ropes()]
        if self.uses_mrope:
            self._axes = arch.rope.axes().to(self._ops.device)
            self._rows = torch.arange(1 << 20, dtype=torch.int32, device=self._ops.device)

    def layout(self, page_size: int) -> PageLayout:
        regions = [r for layer in self._layers for r in layer.page_regions(page_size)]
        return _not_empty(regions, "no_kv")

    def state_layout(self) -> PageLayout:
        regions = [r for layer in self._layers for r in layer.state_regions()]
        return _not_empty(regions, "no_state") if self.arch.recurrent else PageLayout(())

    def forward(self, inputs: ModelInputs, regions: Regions) -> Tensor:
        ops, arch, loras = self._ops, self.arch, None
        residual, hidden = self._first_hidden_states(inputs), None
        if inputs.lora_slots is not None:
            loras = ops.group(inputs.lora_slots, self._adapter_slots)
        ropes = self.rope_inputs(inputs)
        for layer in self._layers:
            if layer.index and inputs.inputs_embeds:
                self._add_deepstack(residual, *inputs.inputs_embeds, layer.index)
            self._show(layer.index, residual, hidden)
            logits_indices = inputs.logits_indices if layer is self._last_layer else None
            rope = ropes[-1 if layer.windowed else 0]
            residual, hidden = layer(residual, hidden, regions, rope, loras, logits_indices)
        if not self._last_layer:
            return self._shard.send(residual, hidden)
        self._show(arch.num_hidden_layers, residual, hidden)
        return ops.rms_norm(residual, self._norm, arch.rms_norm_eps, add=hidden)

    def logits(self, states: Tensor) -> Tensor:
        logits, arch = self._ops.linear(states, self.head), self.arch
        if self.is_classifier:
            return logits
        if arch.logit_scale != 1 or arch.logit_softcap:
            self._ops.scale(logits, arch.logit_scale, arch.logit_softcap)
        return self._shard.gather_logits(logits, self._vocab)

    def rope_inputs(self, inputs: ModelInputs) -> list[RopeTable]:
        """One for each rope. With M-RoPE, a table is built for the step, with a row per token."""
        if inputs.mrope_positions is None:
            return [
                RopeTable(table, inputs.batch, inputs.window_batches, {})
                for table in self.rope_tables
            ]
        table = self._ops.gather_mrope(self.rope_tables[0], inputs.mrope_positions, self._axes)
        batch = replace(inputs.batch, positions=self._rows[: len(table)])
        return [RopeTable(table, batch, inputs.window_batches, {})]

    def _show(self, layer: int, residual: Tensor, hidden: Tensor | None) -> None:
        if self.on_layer_input:
            self.on_layer_input(layer, residual, hidden)

    def _load_layers(self, loader: WeightLoader) -> Sequence[DecoderLayer]:
        """Layers that share an indexer's selection stay on that indexer's pipeline stage."""
        arch, count = self.arch, self.arch.num_hidden_layers
        shared = arch.indexer.shared_layers if arch.indexer else ()
        starts = [*(index for index in range(count) if index not in shared), count]
        own = self._shard.layers(len(starts) - 1)
        return [DecoderLayer(arch, loader, i) for i in range(starts[own.start], starts[own.stop])]

    def _rope_table(self, rope: Rope, head_dim: int, context: int) -> Tensor:
        if not self.arch.use_rope:
            return torch.empty(context, 0, dtype=torch.float32, device=self._ops.device)
        table = rope.table(context, head_dim)
        if short := self.short_rope:
            rope = msgspec.structs.replace(rope, divisors=rope.short_divisors or rope.divisors)
            table = torch.cat([table, rope.table(short.context, head_dim)])
        return table.to(self._ops.device)

    def _load_embeddings(self, loader: WeightLoader, head: tuple[str, int] | None) -> None:
        table, width = f"{self.arch.prefix}{self.arch.names.embedding}", self.hidden_size
        self.embedding_module, self.head_module = table, head[0] if head else table
        if not head:
            loader.tied["lm_head.weight"] = f"{table}.weight"
        else:
            loader.quantizer.untied_embedding = table
        if self._shard.is_first_stage or (self._shard.is_last_stage and not head):
            self.embedding = loader.matrix(table, self.vocab_size, width, self._vocab.span)
            self.head = self.embedding
        if self._shard.is_last_stage and head and self.is_classifier:
            self.head = loader.unquantized_matrix(*head, width)
        elif self._shard.is_last_stage and head:
            self.head = loader.matrix(*head, width, self._vocab.span)

    def _add_deepstack(self, residual: Tensor, rows: Tensor, values: Tensor, layer: int) -> None:
        """Add the features that join an image's rows just before `layer`, if there are any."""
        features = values[:, layer * self.hidden_size : (layer + 1) * self.hidden_size]
        if features.shape[1]:
            sums = self._ops.take(residual, rows)
            self._ops.add(sums, features)
            self._ops.put(residual, rows, sums)

    def _first_hidden_states(self, inputs: ModelInputs) -> Tensor:
        """The embeddings, or what the previous pipeline stage sends."""
        ops, arch = self._ops, self.arch
        if not self._shard.is_first_stage:
            return self._shard.receive(len(inputs.tokens), arch.hidden_size)
        residual = self._shard.embed(ops, self.embedding, self._vocab, inputs.tokens)
        # As in transformers, Gemma scales its table and Granite whatever it is given.
        if arch.embedding_scale != 1 and arch.post_norms:
            ops.scale(residual, arch.embedding_scale)
        if inputs.inputs_embeds:
            rows, values = inputs.inputs_embeds
            ops.put(residual, rows, values[:, : arch.hidden_size])
        if arch.embedding_scale != 1 and not arch.post_norms:
            ops.scale(residual, arch.embedding_scale)
        return residual


def _not_empty(regions: list[Region], name: str) -> PageLayout:
    """A pipeline stage may have nothing to store, but it must keep pages as the others do."""
    return PageLayout(tuple(regions) or (Region(name, torch.uint8, (_UNUSED_BYTES,)),))


def _for_long(arch: Architecture) -> Architecture:
    windowed = arch.windowed_rope.for_long() if arch.windowed_rope else None
    return msgspec.structs.replace(arch, rope=arch.rope.for_long(), windowed_rope=windowed)


def _short_rope(ropes: list[Rope], context: int) -> ShortRope | None:
    originals = {rope.original_max_position_embeddings for rope in ropes if rope.short_divisors}
    if len(originals) > 1:
        raise EngineError("the layers' longropes differ in original_max_position_embeddings")
    if not originals:
        return None
    factors = identity.of_struct([rope.short_divisors for rope in ropes])
    return ShortRope(min(*originals, context), hashlib.sha256(factors.encode()).hexdigest())
