"""A transformers model behind the `Model` interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.models.layout import PageLayout
from engine.models.model import Model, ModelInputs, Regions
from engine.models.transformers_backend.attention_trace import TRACING, trace_attention
from engine.models.transformers_backend.capture_check import find_host_transfer
from engine.models.transformers_backend.meta_model import MetaModel, UnsupportedModel, model_errors
from engine.models.transformers_backend.paged_attention import CONTEXT, PAGED, ForwardContext
from engine.models.transformers_backend.pipeline import Pipeline, find_layers
from engine.models.transformers_backend.probes import is_stock, probe_identity
from engine.models.transformers_backend.ropes import pin_ropes, varies_with_length
from engine.models.transformers_backend.tensor_parallel import TensorParallel
from engine.models.transformers_backend.weights import WeightFiller
from engine.models.vision_families import WeightPrefixes
from engine.models.weight_loader import WeightLoader
from engine.protocol.model_info import ShortRope
from engine_kernels.metadata import Batch
from engine_kernels.ops import Ops
from engine_kernels.reference import ReferenceOps

_PROBED = 1021  # values of a layer's KV
_TRIAL_PAGE = 16
_TRIAL_CHUNKS = (0, 2), (2, 3), (3, 5), (5, 7)


class TransformersModel(Model):
    """A step's sequences go through the base model packed as one, each with its own positions.

    `logits` runs the model's whole forward pass, which may scale or cap them, with the base model
    replaced by a stub that returns the given hidden states.
    """

    batch_invariant = False
    host_transfer: str | None = None
    """On a GPU, the operation for which its steps cannot be captured, if there is one."""

    def __init__(
        self,
        meta_model: MetaModel,
        loader: WeightLoader,
        length: int,
        slots: int,
        names: WeightPrefixes | None,
    ) -> None:
        self._root = root = meta_model.module
        self._ops, self._task, self._adapter_slots = loader.ops, meta_model.task, slots
        self._length, self._shard = length, loader.shard
        self.computes_logits = self._shard.is_last_stage
        self._no_rope = torch.empty(2 * length, 0, device=self._ops.device)
        self.is_classifier = self._task == "score"
        self.identity = dict(meta_model.identity)
        with model_errors("loading it"):
            self.vocab_size, self.hidden_size = root.get_input_embeddings().weight.shape
            if self.is_classifier and not hasattr(root, "score"):
                raise UnsupportedModel("its scoring head is not one of the last token's state")
            self._body = root.base_model.get_decoder()
            # That check reads the tokens back, and packed sequences have no padding.
            self._body.warn_if_padding_and_no_attention_mask = lambda *_: None
            self._step: Callable[..., Any] = self._body
            self._split = TensorParallel(root.config, self._shard)
            if self._shard.tp_size > 1:
                layers = find_layers(self._body)
                prefix = next(name for name, module in root.named_modules() if module is layers)
                self._split.add_layers(layers, prefix)
            self._pipeline = Pipeline(root, self._shard, self._ops)
            filler = WeightFiller(root, loader, names, self._split)
            filler.fill(self._pipeline.remote)
            root.get_input_embeddings().register_forward_hook(_insert_inputs_embeds)
            if varies_with_length(root.config):
                self.identity["rope_length"] = str(length)
                if context := pin_ropes(root, length):
                    self.short_rope = ShortRope(context, "as in its config")
        with model_errors("a trial run"), torch.no_grad():
            tokens = _trial_tokens(self.vocab_size, length).to(self._ops.device)
            self._trace_attention(tokens[0], length)
            # LoRA slots are per token, so LoRA needs a module whose input has a row per token.
            loader.lora_targets[:] = [
                projection
                for projection in filler.projections
                if projection.last_input_rows == tokens.shape[1]
                and not any(".experts." in name for name in projection.output_sizes)
            ]
            self._compare(tokens)
            # A CUDA graph holds torch's kernels as well as ours. A CPU's holds only ours.
            if on_gpu := self._ops.name == "cuda":
                found = self._shard.all_gather_object(self._find_host_transfer(tokens), str | None)
                self.host_transfer = next(filter(None, found), None)
            self.capturable = on_gpu and not self.host_transfer

    def compile(self) -> None:
        """Put the base model through torch.compile, now and for steps of every size."""
        table = self._root.get_input_embeddings()
        table.forward = torch.compiler.disable(table.forward)  # Its weight is no tensor.
        self._step = torch.compile(self._body, dynamic=True)
        with model_errors("torch.compile"), torch.no_grad():
            tokens = _trial_tokens(self.vocab_size, self._length).to(self._ops.device)
            self._compare(tokens)
            ops, regions = self._trial_pages()  # One token has a graph of its own.
            self._forward(ops, _chunks(tokens[:1, :1], 0), regions)

    def identity_of_code(self, root: bytes, cache_dir: Path) -> dict[str, str]:
        with model_errors("probing the model's code"):
            own = self._probe()
        parts = self._shard.all_gather_object(own.tobytes(), bytes)
        probe = np.frombuffer(b"".join(parts), own.dtype).reshape(-1, _PROBED)
        fields = probe_identity(probe, root, cache_dir, partial(is_stock, self._root))
        # Ranks on several machines have their own records, and must agree on the key.
        return max(self._shard.all_gather_object(fields, dict[str, str]), key=len)

    def layout(self, page_size: int) -> PageLayout:
        return self._layout(self._ops, page_size)

    @torch.no_grad()
    def forward(self, inputs: ModelInputs, regions: Regions) -> Tensor:
        return self._forward(self._ops, inputs, regions)

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        if self._task == "embed":  # a token is still sampled, and thrown away
            return states.new_zeros(len(states), self.vocab_size)
        if self.is_classifier:
            return self._root.score(states)
        self._body.forward = lambda *_, **__: self._output(last_hidden_state=states[None])
        try:
            tokens = states.new_zeros(1, len(states), dtype=torch.long)
            logits = self._root(input_ids=tokens, use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits.to(self._ops.activation_dtype)

    def _layout(self, ops: Ops, page_size: int) -> PageLayout:
        calls = enumerate(self._calls)
        return PageLayout(tuple(call.region(f"kv{i}", ops, page_size) for i, call in calls))

    def _forward(
        self, ops: Ops, inputs: ModelInputs, regions: Regions, eager: bool = False
    ) -> Tensor:
        batches = (inputs.window_batches.get(name, inputs.batch) for name in regions)
        calls = zip(self._calls, regions.values(), batches, strict=True)
        context = ForwardContext(
            ops, calls, self._no_rope, inputs.batch, inputs_embeds=inputs.inputs_embeds
        )
        if inputs.lora_slots is not None:
            context.adapters = ops.group(inputs.lora_slots, self._adapter_slots)
        before = CONTEXT.set(context)
        try:
            positions = inputs.batch.positions % self._length  # see `short_rope`
            states = _run(
                self._body if eager else self._step, inputs.tokens, positions
            ).last_hidden_state
        finally:
            CONTEXT.reset(before)
        return states[0].index_select(0, inputs.logits_indices).to(self._ops.activation_dtype)

    def _find_host_transfer(self, tokens: Tensor) -> str | None:
        ops, regions = self._trial_pages()
        steps = [_chunks(chunk, 0) for chunk in (tokens[:1, :1], tokens)]
        return find_host_transfer(
            lambda: [self.logits(self._forward(ops, inputs, regions)) for inputs in steps],
            tokens.device,
        )

    def _trace_attention(self, tokens: Tensor, length: int) -> None:
        def run() -> None:
            positions = torch.arange(len(tokens), device=tokens.device)
            self._output = type(_run(self._body, tokens, positions))

        self._root.config._attn_implementation = TRACING
        with self._as_whole():
            calls = trace_attention(run, len(tokens), length)
        self._calls = [self._split.own_heads(call) for call in calls]
        if len(calls) < max(1, self._pipeline.num_layers):
            raise UnsupportedModel(
                "some of its layers do not use transformers' attention interface"
            )

    @contextmanager
    def _as_whole(self) -> Iterator[None]:
        with self._split.as_whole(), self._pipeline.as_whole():
            yield

    def _compare(self, tokens: Tensor) -> None:
        """Two sequences, packed, in chunks and split over ranks, must give what each gives alone
        when the model's code sees every tensor whole."""
        config, has_logits = self._root.config, self._task == "generate" and self.computes_logits
        config._attn_implementation = "eager"
        whole = self._root if has_logits else self._body
        with self._as_whole():
            outputs = [whole(input_ids=row[None], use_cache=False) for row in tokens]
        expected = torch.cat([output[0] for output in outputs]).float()

        config._attn_implementation = PAGED
        found = self._in_chunks(tokens)
        if has_logits:
            found = torch.stack([self.logits(states) for states in found])
        # The median, since rounding may send a token to another expert.
        own = ((found - expected).std(dim=-1) / (expected.std(dim=-1) + 1e-9)).median()
        *_, error = self._shard.all_gather_object(float(own), float)  # only the last stage has one
        if not error <= (0.02 if self._ops.activation_dtype == torch.float32 else 0.1):
            split = "cannot be split by this tp and pp, " * (self._shard.world_size > 1)
            raise UnsupportedModel(
                f"on pages its output is {error:.0%} away from that of its own attention, so it "
                f"{split}keeps state elsewhere, ignores position_ids, or overflows in this dtype"
            )

    @torch.no_grad()
    def _probe(self) -> np.ndarray:
        """A row of KV for each layer, and one for its window. Positions span the whole context."""
        ops, regions = self._trial_pages()
        tokens = _trial_tokens(self.vocab_size, self._length).to(ops.device)
        count, short = tokens.shape[1], self.short_rope
        spans = [(0, self._length), (self._length, short.context) if short else (0, count)]
        positions = [first + (size - 1) * i // count for first, size in spans for i in range(count)]
        inputs = _chunks(tokens, 0)
        inputs.batch.positions.copy_(torch.tensor(positions))
        self._forward(ops, inputs, regions, eager=True)  # Compiling must not change the key.
        rows: list[Tensor] = []
        for call, region in zip(self._calls, regions.values(), strict=True):
            written = region[..., :count, :].flatten().float().cpu()
            indices = torch.linspace(0, len(written) - 1, _PROBED, dtype=torch.float64).long()
            rows += written[indices], torch.full((_PROBED,), float(call.window))
        return torch.stack(rows).numpy()

    def _trial_pages(self) -> tuple[Ops, Regions]:
        """The reference backend, and two pages in the activations' dtype, which lose no bits."""
        ops = ReferenceOps(self._ops.device, self._ops.activation_dtype)
        layout = self._layout(ops, _TRIAL_PAGE)
        pages = torch.zeros(2, layout.page_bytes, dtype=torch.uint8, device=ops.device)
        return ops, layout.views(pages)

    def _in_chunks(self, tokens: Tensor) -> Tensor:
        ops, regions = self._trial_pages()
        states = []
        for start, end in _TRIAL_CHUNKS:
            if count := (chunk := tokens[:, start:end]).shape[1]:
                inputs = _chunks(chunk, start)
                states.append(self._forward(ops, inputs, regions).unflatten(0, (2, count)))
        return torch.cat(states, dim=1)


def _trial_tokens(vocabulary: int, length: int) -> Tensor:
    shape = 2, min(_TRIAL_CHUNKS[-1][1], length)
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))


def _run(body: Callable[..., Any], tokens: Tensor, positions: Tensor) -> Any:
    return body(input_ids=tokens[None].long(), position_ids=positions[None].long(), use_cache=False)


def _chunks(tokens: Tensor, start: int) -> ModelInputs:
    """A chunk for each row of `tokens`. Sequence i has page i."""
    (sequences, count), tokens = tokens.shape, tokens.flatten().int()
    span, pages = range(start, start + count), range(sequences)
    batch = Batch(
        positions=tokens.new_tensor([*span] * sequences),
        slots=tokens.new_tensor([page * _TRIAL_PAGE + at for page in pages for at in span]),
        query_starts=tokens.new_tensor(range(0, len(tokens) + 1, count)),
        lengths=tokens.new_tensor([span.stop] * sequences),
        page_starts=tokens.new_tensor(pages),
        pages=tokens.new_tensor(pages),
        decodes=sequences * (count == 1),
        longest_query=count,
    )
    return ModelInputs(tokens, batch, tokens.new_tensor(range(len(tokens))))


@torch.compiler.disable
def _insert_inputs_embeds(module: Any, arguments: Any, embeddings: Tensor) -> None:
    if (context := CONTEXT.get()) and context.inputs_embeds:
        rows, values = context.inputs_embeds
        embeddings[0, rows.long()] = values.to(embeddings.dtype)
