"""Gemma 4's assistant: an MTP head in a repository of its own, which reads the model's KV."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models.architecture import Architecture, Positive
from engine.models.config import Json, ModelConfig
from engine.models.families import parse_config
from engine.models.gemma4.attention import kv_source
from engine.models.gemma4.layer import Gemma4Layer
from engine.models.mixer import RopeTable
from engine.models.model import Regions
from engine.models.weight_loader import WeightLoader, WeightSource
from engine.validation import checked
from engine.worker.model_runner import ModelRunner
from engine.worker.spec_decode.draft_length import StepCosts
from engine.worker.spec_decode.hidden_states import HiddenStateTap, StepStates
from engine.worker.spec_decode.network_proposer import PRIOR_RATE, DraftState
from engine.worker.spec_decode.proposer import AcceptanceRate, DraftContext, KeptTokens, Proposer
from engine.worker.step import Step
from engine_kernels.metadata import Batch
from engine_kernels.requests import NUM_FIELDS
from engine_kernels.weights import Matrix

MODEL_TYPE = "gemma4_assistant"

_SOURCES = "kv0", "kv1"
"""Its layers follow two that stand for the model's last windowed layer and its last full one."""


class _Config(msgspec.Struct):
    text_config: Json
    backbone_hidden_size: Positive = 1536
    use_ordered_embeddings: bool = False
    num_centroids: Positive = 2048
    centroid_intermediate_top_k: Positive = 32


class Gemma4Assistant:
    """All of a request's drafts are made at the position of its last token, and store no KV."""

    def __init__(
        self,
        config: ModelConfig,
        loader: WeightLoader,
        target: Architecture,
        target_embedding: Matrix,
        length: int,
    ) -> None:
        try:
            self._config = own = checked(config.fields, _Config)
        except ValueError as error:
            raise config.refusal(error) from None
        fields = own.text_config | {"model_type": "gemma4_text", "num_kv_shared_layers": 0}
        arch, _ = parse_config(config, fields, length)
        if _shared_sizes(arch, own.backbone_hidden_size) != _shared_sizes(target):
            raise EngineError("it is the assistant of a model with other sizes, heads or ropes")
        self.loader, self._ops, self._arch = loader, loader.ops, arch
        self._embedding, self._embedding_scale = target_embedding, target.embedding_scale
        width, outer = arch.hidden_size, own.backbone_hidden_size
        self._pre_projection = loader.matrix("pre_projection", width, 2 * outer)
        self._post_projection = loader.matrix("post_projection", outer, width)
        self._layers = _load_layers(arch, loader)
        self._norm = loader.vector("model.norm.weight", width)
        self._load_output(loader)
        self._ropes = [rope.table(length, size).to(self._ops.device) for rope, size in arch.ropes()]

    def __call__(
        self, tokens: Tensor, states: Tensor, regions: Regions, batches: dict[str, Batch]
    ) -> tuple[Tensor, Tensor]:
        """The likeliest next tokens, and the states to go on from. Both mappings are by source."""
        ops = self._ops
        embedded = ops.embed(self._embedding, tokens)
        ops.scale(embedded, self._embedding_scale)
        residual = ops.linear(torch.cat([embedded, states], 1), self._pre_projection)
        for layer in self._layers:
            batch = batches[_SOURCES[not layer.windowed]]
            rope = RopeTable(self._ropes[layer.windowed], batch, {}, {})
            attended = layer.attend(residual, regions, rope, None)
            residual = layer.feed_forward(residual, attended, None, regions, batch, None)
        final = ops.rms_norm(residual, self._norm, self._arch.rms_norm_eps)
        return self._likeliest(final).int(), ops.linear(final, self._post_projection)

    def _load_output(self, loader: WeightLoader) -> None:
        own, count, width = self._config, self._arch.vocab_size, self._arch.hidden_size
        module = "lm_head" if "lm_head.weight" in loader.checkpoint else "model.embed_tokens"
        loader.checkpoint.skip("model.embed_tokens.")
        self._output = loader.matrix(module, count, width)
        if not own.use_ordered_embeddings:
            return
        if count % own.num_centroids or own.centroid_intermediate_top_k > own.num_centroids:
            raise EngineError("num_centroids does not fit its vocabulary and its top k")

        def read_clusters(source: WeightSource) -> Tensor:
            name, kinds = "masked_embedding.token_ordering", (torch.int64, torch.int32)
            tokens = source.checkpoint.take(name, count, dtypes=kinds)
            if tokens.min() < 0 or tokens.max() >= count:
                raise EngineError(f"{name} has tokens that are not in the vocabulary")
            return tokens.to(self._ops.device, torch.int32, copy=True).view(own.num_centroids, -1)

        self._clusters = loader.load(read_clusters)
        self._centroids = loader.unquantized_matrix(
            "masked_embedding.centroids", own.num_centroids, width
        )

    def _likeliest(self, states: Tensor) -> Tensor:
        """With ordered embeddings, only the tokens of the nearest clusters are scored."""
        ops, own = self._ops, self._config
        if not own.use_ordered_embeddings:
            return ops.linear(states, self._output).argmax(1)
        nearest = ops.linear(states, self._centroids).topk(own.centroid_intermediate_top_k).indices
        tokens = self._clusters[nearest].flatten(1)
        rows = ops.embed(self._output, tokens.flatten()).unflatten(0, tokens.shape)
        return tokens.gather(1, (rows @ states[:, :, None]).argmax(1))[:, 0]


def _shared_sizes(arch: Architecture, hidden_size: int = 0) -> object:
    """What an assistant must have in common with its model."""
    full_heads = arch.gemma4 and arch.gemma4.num_global_key_value_heads
    heads = arch.num_key_value_heads, full_heads, arch.window
    return hidden_size or arch.hidden_size, arch.vocab_size, heads, arch.ropes()


def _load_layers(arch: Architecture, loader: WeightLoader) -> list[Gemma4Layer]:
    assert arch.gemma4
    count, first = arch.num_hidden_layers, len(_SOURCES)
    config = msgspec.structs.replace(arch.gemma4, num_kv_shared_layers=count)
    windowed = 0, *(first + index for index in arch.windowed_layers)
    arch = msgspec.structs.replace(arch, num_hidden_layers=first + count, windowed_layers=windowed)
    return [Gemma4Layer(arch, config, loader, first + i, f"model.layers.{i}") for i in range(count)]


def source_regions(tap: HiddenStateTap) -> dict[str, str]:
    """The model's regions that an assistant reads, by its own names for them."""
    arch = tap.decoder.arch
    if not (arch.gemma4 and arch.windowed_layers):
        raise EngineError("it drafts only for a native Gemma 4 model")
    last = max(arch.windowed_layers), arch.num_hidden_layers - 1
    names = [f"kv{kv_source(arch, arch.gemma4, layer)}" for layer in last]
    if not {region.name for region in tap.layout(1).regions} >= set(names):
        raise EngineError("pp must leave the last windowed layer on the last stage")
    return dict(zip(_SOURCES, names, strict=True))


class AssistantProposer(Proposer):
    """It has no pages of its own, so it drafts at full speed after any hit."""

    def __init__(
        self, assistant: Gemma4Assistant, tap: HiddenStateTap, sources: dict[str, str]
    ) -> None:
        self._assistant, self._tap, self._sources = assistant, tap, sources
        self._acceptance_rate, self._costs = AcceptanceRate(PRIOR_RATE), StepCosts()
        self._states: dict[DraftContext, DraftState] = {}
        self._launched = deque[tuple[StepStates, np.ndarray]]()
        self._last_rows: dict[DraftContext, tuple[StepStates, int, int]] = {}
        """The step and the row of each request's last hidden state, and its request index."""

    def attach(self, target: ModelRunner, root: Callable[[], bytes]) -> None:
        self._target = target

    def acceptance_probs(self, seq: DraftContext, most: int) -> list[float]:
        return [float(self._states[seq].acceptance_rate)] * most if seq in self._states else []

    def seconds(self, batch_size: int) -> float:
        return self._costs(batch_size)

    def launched(self, step: Step) -> None:
        layout = step.layout
        states = StepStates(self._target.compute, lambda: self._tap.states[: layout.shape.tokens])
        self._launched.append((states, layout.for_tokens(layout.request_indices)))

    def observe(self, runs: Iterable[KeptTokens], seconds: float) -> None:
        self._costs.age()
        states, indices = self._launched.popleft()
        for seq, _, rows in runs:
            state = self._states.setdefault(seq, DraftState(AcceptanceRate(self._acceptance_rate)))
            state.score(seq.tokens)
            state.drafts, self._last_rows[seq] = [], (states, rows[-1], int(indices[rows[-1]]))

    async def draft(self, counts: dict[DraftContext, int]) -> dict[DraftContext, list[int]]:
        if not counts:
            return {}
        seqs, depth, steps = list(counts), max(counts.values()), list[Tensor]()
        started = time.perf_counter()
        await asyncio.wrap_future(
            self._target.compute(lambda: steps.append(self._run(seqs, depth)))
        )
        self._costs.observe(len(seqs), (time.perf_counter() - started) / depth)
        for seq, tokens in zip(seqs, steps[0].tolist(), strict=True):
            state = self._states[seq]
            state.drafts, state.drafted_at = tokens[: counts[seq]], len(seq.tokens)
        return {seq: self._states[seq].drafts for seq in seqs}

    def remove_request(self, seq: DraftContext) -> None:
        self._states.pop(seq, None)
        self._last_rows.pop(seq, None)

    def sleep(self) -> None:
        self._move_weights(torch.device("cpu"))

    def wake(self) -> None:
        self._move_weights(self._target.device.ops.device)

    def _move_weights(self, device: torch.device) -> None:
        def move() -> None:
            for tensor in self._assistant.loader.tensors:
                tensor.data = tensor.data.to(device)

        self._target.compute(move).result()

    def _run(self, seqs: list[DraftContext], depth: int) -> Tensor:
        """[requests, depth]: their drafts, in host memory."""
        views = self._target.cache_layout.views(self._target.pages)
        regions = {source: views[name] for source, name in self._sources.items()}
        last_rows, batches = [self._last_rows[seq] for seq in seqs], self._batches(seqs)
        states = torch.stack([step.tensor[row] for step, row, _ in last_rows])
        tokens = [self._upload([seq.tokens[-1] for seq in seqs])]
        for _ in range(depth):
            token, states = self._assistant(tokens[-1], states, regions, batches)
            tokens.append(token)
        return torch.stack(tokens[1:], 1).cpu()

    def _batches(self, seqs: list[DraftContext]) -> dict[str, Batch]:
        """A request's last token has no KV yet, so its position is also the length to attend to."""
        requests, count, tables = self._target.requests, len(seqs), self._target.cache_layout.tables
        lengths = self._upload([len(seq.tokens) - 1 for seq in seqs])
        starts = [self._last_rows[seq][2] * requests.record_size + NUM_FIELDS for seq in seqs]
        batch = Batch(
            positions=lengths,
            slots=self._upload([-1] * count),
            query_starts=self._upload(list(range(count + 1))),
            lengths=lengths,
            page_starts=self._upload(starts),
            pages=requests.table.view(-1),
            decodes=count,
            longest_query=1,
        )
        table_of = {r.name: index for index, table in enumerate(tables) for r in table.regions}
        return {
            source: replace(batch, pages=batch.pages[table_of[name] * requests.table_size :])
            for source, name in self._sources.items()
        }

    def _upload(self, values: list[int]) -> Tensor:
        return self._target.device.upload(np.array(values, np.int32))
