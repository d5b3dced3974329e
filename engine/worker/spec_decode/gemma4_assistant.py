"""Gemma 4's assistant: an MTP head in a repository of its own, which reads the model's KV."""

import msgspec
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
from engine.worker.spec_decode.hidden_states import HiddenStateTap
from engine_kernels.metadata import Batch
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


class AssistantLayers:
    """They read the model's KV heads, and so are split among ranks as the model's layers are."""

    def __init__(
        self, config: ModelConfig, loader: WeightLoader, tap: HiddenStateTap, length: int
    ) -> None:
        self.sources, self.target = _source_regions(tap), tap.decoder.arch
        try:
            self.config = own = checked(config.fields, _Config)
        except ValueError as error:
            raise config.refusal(error) from None
        fields = own.text_config | {"model_type": "gemma4_text", "num_kv_shared_layers": 0}
        arch, _ = parse_config(config, fields, length)
        if _shared_sizes(arch, own.backbone_hidden_size) != _shared_sizes(self.target):
            raise EngineError("it is the assistant of a model with other sizes, heads or ropes")
        self.arch, self.loader, self._layers = arch, loader, _load_layers(arch, loader)
        self._ropes = [
            rope.table(length, size).to(loader.ops.device) for rope, size in arch.ropes()
        ]

    def __call__(self, residual: Tensor, regions: Regions, batches: dict[str, Batch]) -> Tensor:
        """Only the drafting rank has the input, and the others give zeros."""
        self.loader.shard.all_reduce(residual)
        for layer in self._layers:
            batch = batches[_SOURCES[not layer.windowed]]
            rope = RopeTable(self._ropes[layer.windowed], batch, {}, {})
            attended = layer.attend(residual, regions, rope, None)
            residual = layer.feed_forward(residual, attended, None, regions, batch, None)
        return residual


class Gemma4Assistant:
    """All of a request's drafts are made at the position of its last token, and store no KV."""

    def __init__(
        self, layers: AssistantLayers, loader: WeightLoader, target_embedding: Matrix
    ) -> None:
        self.layers, self._ops = layers, loader.ops
        self._config, self._arch, self._embedding = layers.config, layers.arch, target_embedding
        width, outer = self._arch.hidden_size, self._config.backbone_hidden_size
        self._pre_projection = loader.matrix("pre_projection", width, 2 * outer)
        self._post_projection = loader.matrix("post_projection", outer, width)
        self._norm = loader.vector("model.norm.weight", width)
        self._load_output(loader)

    def __call__(
        self, tokens: Tensor, states: Tensor, regions: Regions, batches: dict[str, Batch]
    ) -> tuple[Tensor, Tensor]:
        """The likeliest next tokens, and the states to go on from. Both mappings are by source."""
        ops = self._ops
        embedded = ops.embed(self._embedding, tokens)
        ops.scale(embedded, self.layers.target.embedding_scale)
        residual = ops.linear(torch.cat([embedded, states], 1), self._pre_projection)
        residual = self.layers(residual, regions, batches)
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


def _source_regions(tap: HiddenStateTap) -> dict[str, str]:
    """The model's regions that an assistant reads, by its own names for them."""
    arch = tap.decoder.arch
    if not (arch.gemma4 and arch.windowed_layers):
        raise EngineError("it drafts only for a native Gemma 4 model")
    last = max(arch.windowed_layers), arch.num_hidden_layers - 1
    names = [f"kv{kv_source(arch, arch.gemma4, layer)}" for layer in last]
    if not {region.name for region in tap.layout(1).regions} >= set(names):
        raise EngineError("pp must leave the last windowed layer on the last stage")
    return dict(zip(_SOURCES, names, strict=True))
