"""Choosing whose code runs a model, and loading it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec
from torch import Tensor

from engine.config import EngineConfig, format_size
from engine.errors import EngineError
from engine.models.architecture import Architecture
from engine.models.checkpoint import Checkpoint, NoWeights, RandomWeights, Safetensors
from engine.models.config import ModelConfig
from engine.models.decoder import Decoder
from engine.models.families import NotNative, describe
from engine.models.loader import Loader
from engine.models.model import Model
from engine.models.quantization import Quantizer
from engine.models.shard import WHOLE, Shard
from engine.recipe import Media, Recipe
from engine.vision.families import Names, family_of
from engine_kernels.ops import Ops
from tiers.memory import return_freed_memory


class Tower(Protocol):
    def embed(self, image: Media, first: int, last: int, recipe: Recipe) -> Tensor:
        """The rows from `first` to `last` among its tokens. Runs on the compute stream."""

    def rehearse(self) -> None:
        """Take the memory that the largest image needs."""

    def rebase(self, root: bytes) -> None:
        """Say which weights it has, before the first image and after every change."""


class Opened(NamedTuple):
    model: Model
    loader: Loader
    length: int
    """The most tokens that a sequence may have."""
    summary: str
    tower: Tower | None = None


def open_model(
    settings: EngineConfig, config: ModelConfig, ops: Ops, room: int, shard: Shard = WHOLE
) -> Opened:
    """`room` is the device's free memory."""
    reason = "model_impl is transformers"
    if settings.model_impl != "transformers":
        try:
            return _open_native(settings, config, ops, room, shard)
        except NotNative as error:
            if settings.model_impl == "native":
                raise
            reason = str(error)
    if shard.devices > 1:
        raise EngineError(f"{reason}, and transformers' code needs a tp and a pp of 1")
    return _open_foreign(settings, config, ops, room, reason)


def _open_native(
    settings: EngineConfig, config: ModelConfig, ops: Ops, room: int, shard: Shard
) -> Opened:
    family, encoder, tower = family_of(config), None, None
    fields = family.text_fields(config) if family else config.fields
    shape, context = describe(config, fields, settings.max_model_len)
    length = _length(settings, context)
    if family and family.sees and not settings.language_model_only:
        if shard.devices > 1:
            raise EngineError("a vision tower needs a tp and a pp of 1: set language_model_only")
        from engine.vision.encoders import encoder_of  # which imports transformers
        from engine.vision.tower import CachedTower

        encoder = encoder_of(config, ops)
        tower = CachedTower(encoder, settings, shape.hidden_size, length)
    _check_room(settings, config, ops, shape.parameters, room - (encoder.size if encoder else 0))
    loader = Loader(ops, _checkpoint(settings, config, ops), _quantizers(settings, config), shard)
    names = family.names_in(loader.checkpoint.files) if family else Names(shape.prefix, ())
    shape = msgspec.structs.replace(shape, prefix=names.decoder)
    model = _decoder(settings, config, shape, loader, length, names.head)
    if encoder:
        encoder.load(loader, names.tower)
    else:
        loader.checkpoint.skip(*names.tower)
    loader.finish()
    return_freed_memory()
    summary = f"native {config.fields['model_type']}"
    summary += " without its vision tower" if family and not tower else ""
    return Opened(model, loader, length, summary, tower)


def _open_foreign(
    settings: EngineConfig, config: ModelConfig, ops: Ops, room: int, reason: str
) -> Opened:
    from engine.models.foreign.blueprint import Blueprint, Unfit  # which imports transformers
    from engine.models.foreign.model import Foreign

    name = f"transformers' {config.fields.get('model_type')}"
    try:
        blueprint = Blueprint(config, ops.activation_dtype, settings.trust_remote_code)
        if not (context := blueprint.context or settings.max_model_len):
            raise Unfit("its config gives no context, so max_model_len must be set")
        length = _length(settings, context)
        _check_room(settings, config, ops, blueprint.parameters, room)
        loader = Loader(ops, _checkpoint(settings, config, ops), _quantizers(settings, config))
        model = Foreign(blueprint, loader, length, settings.max_loras)
    except Unfit as error:
        raise EngineError(f"{reason}, and {name} cannot run on paged attention: {error}") from error
    loader.finish()
    return_freed_memory()
    return Opened(model, loader, length, f"{name}, since {reason}")


def _decoder(
    settings: EngineConfig,
    config: ModelConfig,
    shape: Architecture,
    loader: Loader,
    length: int,
    head_name: str,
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
    elif f"{head_name}.weight" in checkpoint or (
        config.task == "generate" and not shape.tie_word_embeddings
    ):
        head = head_name, shape.vocab_size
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
        need, free = format_size(parameters * size), format_size(max(room, 0))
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
