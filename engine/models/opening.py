"""Choosing whose code runs a model, and loading it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec
from torch import Tensor

from engine.config import EngineConfig, format_size
from engine.errors import EngineError
from engine.messages import Media
from engine.models.architecture import Architecture
from engine.models.checkpoint import Checkpoint, NoWeights, RandomWeights, Safetensors
from engine.models.config import ModelConfig
from engine.models.decoder import Decoder
from engine.models.families import describe
from engine.models.loader import Loader
from engine.models.model import Model
from engine.models.quantization import Quantizer
from engine_kernels.ops import Ops


class Tower(Protocol):
    def embed(self, image: Media) -> Tensor:
        """A row for each of its tokens. Runs on the compute stream."""

    def forget(self) -> None:
        """The weights have changed."""


class Opened(NamedTuple):
    model: Model
    loader: Loader
    length: int
    """The most tokens that a sequence may have."""
    summary: str
    tower: Tower | None = None


def open_model(settings: EngineConfig, config: ModelConfig, ops: Ops, room: int) -> Opened:
    """`room` is the device's free memory."""
    shape, context = describe(config, config.text, settings.max_model_len)
    length = _length(settings, context)
    _check_room(settings, config, ops, shape.parameters, room)
    loader = Loader(ops, _checkpoint(settings, config, ops), _quantizers(settings, config))
    model = _decoder(settings, config, shape, loader, length)
    loader.source.quantizer.finish()
    return Opened(model, loader, length, f"native {config.fields['model_type']}")


def _decoder(
    settings: EngineConfig, config: ModelConfig, shape: Architecture, loader: Loader, length: int
) -> Decoder:
    checkpoint = loader.checkpoint
    if shape.latent and loader.ops.kv_format:
        raise EngineError("kv_cache_dtype must be auto for a model with latent attention")
    if "embed_tokens.weight" in checkpoint:  # saved without the module that holds a head
        shape = msgspec.structs.replace(shape, prefix="")
    drafting = range(config.text.get("num_nextn_predict_layers") or 0)
    checkpoint.skip(*(f"{shape.prefix}layers.{shape.num_hidden_layers + i}." for i in drafting))
    head = None
    if config.task == "score":
        head = "score", len(config.labels)
    elif "lm_head.weight" in checkpoint or (
        config.task == "generate" and not shape.tie_word_embeddings
    ):
        head = "lm_head", shape.vocab_size
    return Decoder(shape, loader, length, head, settings.max_loras)


def _length(settings: EngineConfig, context: int) -> int:
    if (settings.max_model_len or 0) > context:
        raise EngineError(f"max_model_len {settings.max_model_len} is beyond the model's {context}")
    return settings.max_model_len or context


def _check_room(
    settings: EngineConfig, config: ModelConfig, ops: Ops, parameters: int, room: int
) -> None:
    """By the least that the weights could take, so that no model that fits is refused."""
    size: float = ops.weight_dtype.itemsize
    if settings.quantization in ("int8", "fp8", "fp8-block"):
        size = 1
    elif settings.quantization or config.fields.get("quantization_config"):
        size = 0.5
    if parameters * size > room:
        need, free = format_size(parameters * size), format_size(room)
        raise EngineError(f"the model needs at least {need} of memory, and only {free} is free")


def _checkpoint(settings: EngineConfig, config: ModelConfig, ops: Ops) -> Checkpoint:
    if settings.load_format == "auto":
        return Safetensors(config.folder)
    if config.fields.get("quantization_config"):
        raise EngineError("load_format must be auto for a model with a quantization_config")
    dummy = settings.load_format == "dummy"
    return RandomWeights(ops.device, ops.weight_dtype) if dummy else NoWeights()


def _quantizers(settings: EngineConfig, config: ModelConfig) -> Callable[[Checkpoint], Quantizer]:
    published = config.fields.get("quantization_config")
    return lambda checkpoint: Quantizer(checkpoint, published, settings.quantization)
