"""Loading a model, with the native decoder or else with the transformers backend."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from torch.cuda import get_device_capability

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.models.architecture import Architecture
from engine.models.checkpoint import Checkpoint, NoWeights, RandomWeights, Safetensors
from engine.models.config import ModelConfig
from engine.models.decoder import Decoder
from engine.models.families import FAMILIES, NotNative, parse_config
from engine.models.files import is_gguf
from engine.models.gemma4.decoder import Gemma4Decoder
from engine.models.model import Model
from engine.models.pooler import Pooler, has_pooling_files, max_seq_length, read_pooler
from engine.models.quantization import Quantizer
from engine.models.shard import UNSHARDED, Shard
from engine.models.vision_families import VisionFamily, WeightPrefixes, family_of, find_prefixes
from engine.models.weight_loader import WeightLoader
from engine.multimodal.placement import place_tower
from engine.multimodal.tower import CachedTower
from engine.protocol.diffusion import BlockDiffusion
from engine.protocol.model_info import EmbeddingInfo
from engine_kernels.ops import Ops
from engine_kernels.reference.activations import can_narrow
from engine_kernels.system import return_freed_memory
from engine_kernels.weights import Matrix
from tiers.sizes import format_size

if TYPE_CHECKING:
    from engine.multimodal.encoders import Encoder


class ModelBundle(NamedTuple):
    config: ModelConfig
    model: Model
    loader: WeightLoader
    length: int
    """The most tokens that a sequence may have."""
    summary: str
    tower: CachedTower | None = None
    pooler: Pooler = Pooler(EmbeddingInfo())
    optional_tower: tuple[str, ...] = ()
    """The prefixes of its tensors, if it has a tower that the keys of text leave out."""
    image_span: int = 0
    """The most tokens of an image that one step must compute together."""
    diffusion: BlockDiffusion | None = None

    def identity(self, page_size: int) -> dict[str, str]:
        """The fields of the root key: all that changes the model's KV, apart from its weights."""
        loader, ops = self.loader, self.loader.ops
        always = {
            "dtype": str(ops.weight_dtype),
            "kernels": ops.name,
            "layout": loader.shard.describe(self.model.layout(page_size)),
        }
        narrowed = {"quantization": loader.quantizer.identity, "kv": ops.kv_format}
        narrowed["activations"] = "8 bits" if ops.quantize_activations else None
        return self.model.identity | always | {name: how for name, how in narrowed.items() if how}


@dataclass(frozen=True)
class ModelLoader:
    settings: EngineConfig
    config: ModelConfig
    ops: Ops
    room: int
    """The free memory of all the model's devices."""
    shard: Shard = UNSHARDED
    hashed: bool = True
    """Whether to hash the weights. Unhashed ones serve only to draft, or until an update."""

    def open(self) -> ModelBundle:
        self.config.check_causal()
        bundle = self._choose()
        bundle.loader.finish()
        if self.settings.quantize_activations:
            check_8_bit_weights(bundle.loader)
        return_freed_memory()
        return bundle._replace(pooler=_pooler(bundle))

    def _choose(self) -> ModelBundle:
        if not (reason := reason_for_transformers(self.settings, self.config)):
            try:
                return self._native()
            except NotNative as error:
                if self.settings.model_impl == "native" or is_gguf(self.config.folder):
                    raise
                reason = str(error)
        refuse_native_only(self.settings, reason)
        return self._transformers(reason)

    def _native(self) -> ModelBundle:
        config, family = self.config, family_of(self.config)
        fields = family.text_fields(config) if family else config.fields
        arch, context = parse_config(config, fields, self.settings.max_model_len)
        length, summary = self._length(context), f"native {config.fields['model_type']}"
        if self.settings.compile:
            raise EngineError(
                "compile is for transformers' code, and this model is native: leave it out, or "
                "set model_impl to transformers"
            )
        sees = family and family.supports_images and not self.settings.language_model_only
        if family and sees and not family.optional_tower:
            return self._native_with_vision(family, arch, length, summary)
        loader = self.weight_loader(arch.parameters)
        names = find_prefixes(loader.checkpoint.files, family, arch.names.embedding)
        has_head = arch.tie_word_embeddings or f"{names.head}.weight" in loader.checkpoint
        if self._only_embeds(loader.checkpoint, has_head, prefixed=bool(names.decoder)):
            return replace(self, config=replace(config, headless=True))._native()
        bundle = ModelBundle(
            config, self._decoder(arch, loader, length, names), loader, length, summary
        )
        if sees:
            return self._with_optional_tower(bundle, names.tower)
        loader.checkpoint.skip(*names.tower)
        tower = "audio" if family and family.hears else "vision"
        return bundle._replace(summary=summary + f" without its {tower} tower" * bool(family))

    def _with_optional_tower(self, bundle: ModelBundle, prefixes: tuple[str, ...]) -> ModelBundle:
        """If the tower cannot be served, the decoder still is, and the summary says why."""
        try:
            encoder = self._servable_encoder(bundle.loader.checkpoint, prefixes)
        except EngineError as error:
            bundle.loader.checkpoint.skip(*prefixes)
            summary = f"{bundle.summary} without its vision tower, since {error}"
            return bundle._replace(summary=summary)
        encoder.load(bundle.loader, prefixes)
        tower = CachedTower(encoder, self.settings, bundle.model.hidden_size, bundle.length)
        span = min(encoder.bidirectional_span, bundle.length)
        return bundle._replace(tower=tower, optional_tower=prefixes, image_span=span)

    def _servable_encoder(self, checkpoint: Checkpoint, prefixes: tuple[str, ...]) -> "Encoder":
        if not any(name.startswith(prefixes) for name in checkpoint.files):
            raise EngineError("no weights were given for it")
        from engine.multimodal.encoders import encoder_of  # transformers is slow to import

        encoder = encoder_of(self.config, place_tower(self.settings, self.ops, self.shard))
        encoder.check_stored(checkpoint, prefixes)
        return encoder

    def _native_with_vision(
        self, family: VisionFamily, arch: Architecture, length: int, summary: str
    ) -> ModelBundle:
        # transformers is slow to import.
        if family.hears:
            from engine.multimodal.audio.encoders import audio_encoder_of as encoder_of
        else:
            from engine.multimodal.encoders import encoder_of

        encoder = encoder_of(self.config, place_tower(self.settings, self.ops, self.shard))
        loader = self.weight_loader(arch.parameters, encoder.size)
        names = find_prefixes(loader.checkpoint.files, family)
        model = self._decoder(arch, loader, length, names)
        encoder.load(loader, names.tower)
        tower = CachedTower(encoder, self.settings, arch.hidden_size, length)
        return ModelBundle(self.config, model, loader, length, summary, tower)

    def _transformers(self, reason: str) -> ModelBundle:
        # transformers is slow to import.
        from engine.models.transformers_backend.meta_model import MetaModel, UnsupportedModel
        from engine.models.transformers_backend.model import TransformersModel

        settings, config, family = self.settings, self.config, _family_with_text(self.config)
        text = text_config(config)
        name = f"transformers' {text.fields.get('model_type')}"
        try:
            meta_model = MetaModel(text, self.ops.activation_dtype, settings.trust_remote_code)
            if not (context := meta_model.context or settings.max_model_len):
                raise UnsupportedModel("its config gives no context, so max_model_len must be set")
            length = self._length(context)
            loader = self._with_dummy_weights().weight_loader(meta_model.parameters)
            stored = loader.checkpoint.files
            names = find_prefixes(stored, family) if family else None
            if not names and self._only_embeds(loader.checkpoint, *meta_model.stored_parts(stored)):
                return replace(self, config=replace(config, headless=True))._transformers(reason)
            model = TransformersModel(meta_model, loader, length, settings.max_loras, names)
            if settings.compile:
                model.compile()
        except UnsupportedModel as error:
            message = f"{reason}, and {name} cannot run on paged attention: {error}"
            raise EngineError(message) from error
        name += " without its vision tower" if family else ""
        summary = f"{name}, since {reason}"
        if model.host_transfer:
            summary += f", without graphs since its code calls {model.host_transfer}"
        return ModelBundle(config, model, loader, length, summary)

    def _only_embeds(self, checkpoint: Checkpoint, has_head: bool, prefixed: bool) -> bool:
        """Whether this is an embedding model that kept the config of a generating one.

        It is, if it was saved as a bare decoder or has pooling files. Otherwise its head is
        missing.
        """
        if self.config.task != "generate" or has_head or not checkpoint.files:
            return False
        return not prefixed or has_pooling_files(self.config.folder)

    def _with_dummy_weights(self) -> "ModelLoader":
        """For `load_format` none, use random weights: on zeros, any model passes the trial run."""
        if self.settings.load_format != "none":
            return self
        random = msgspec.structs.replace(self.settings, load_format="dummy")
        return replace(self, settings=random, hashed=False)

    def _decoder(
        self, arch: Architecture, loader: WeightLoader, length: int, names: WeightPrefixes
    ) -> Decoder:
        config, checkpoint = self.config, loader.checkpoint
        if arch.latent and self.ops.kv_format:
            raise EngineError("kv_cache_dtype must be auto for a model with latent attention")
        arch = msgspec.structs.replace(arch, prefix=names.decoder)
        for index in range(config.text.get("num_nextn_predict_layers") or 0):  # they only draft
            checkpoint.skip(f"{arch.prefix}layers.{arch.num_hidden_layers + index}.")
        if arch.recurrent:
            checkpoint.skip("mtp.")
        head = None
        if config.task == "score":
            head = "score", len(config.labels)
        elif f"{names.head}.weight" in checkpoint or (
            config.task == "generate" and not arch.tie_word_embeddings
        ):
            head = names.head, arch.vocab_size
        checkpoint.skip(*names.unused)
        kind = Gemma4Decoder if arch.gemma4 else Decoder
        return kind(arch, loader, length, head, self.settings.max_loras)

    def _length(self, context: int) -> int:
        meant = max_seq_length(self.config.folder) if self.config.task == "embed" else None
        if (length := self.settings.max_model_len or min(meant or context, context)) > context:
            raise EngineError(f"max_model_len {length} is beyond the model's {context}")
        return length

    def weight_loader(self, parameters: int, tower_bytes: int = 0) -> WeightLoader:
        """Checks memory against a lower bound on the weights, so no model that fits is refused."""
        setting = self.settings.quantization
        published = self.config.fields.get("quantization_config")
        quantizer = Quantizer(setting, published)
        size: float = self.ops.weight_dtype.itemsize
        if quantizer.identity:
            size = 1 if setting in ("int8", "int8-group", "fp8", "fp8-block") else 0.5
        if (least := parameters * size + tower_bytes) > self.room:
            need, free = format_size(least), format_size(self.room)
            raise EngineError(f"the model needs at least {need} of memory, and only {free} is free")
        return WeightLoader(self.ops, self._checkpoint(quantizer), quantizer, self.shard)

    def _checkpoint(self, quantizer: Quantizer) -> Checkpoint:
        if self.settings.load_format == "auto" and is_gguf(self.config.folder):
            from engine.models.gguf.checkpoint import GGUFCheckpoint  # slow to import

            return GGUFCheckpoint(self.config.folder, hashed=self.hashed)
        if self.settings.load_format == "auto":
            return Safetensors(self.config.folder, hashed=self.hashed)
        can_generate = quantizer.is_mxfp4 and self.settings.load_format == "dummy"
        if self.config.fields.get("quantization_config") and not can_generate:
            raise EngineError("load_format must be auto for a model with a quantization_config")
        if self.settings.load_format == "none":
            return NoWeights()
        return RandomWeights(self.ops.device, self.ops.weight_dtype, self.hashed)


def text_config(config: ModelConfig) -> ModelConfig:
    """The config that transformers' code is given."""
    family = _family_with_text(config)
    return family.text_config(config) if family else config


def _family_with_text(config: ModelConfig) -> VisionFamily | None:
    """Its vision family, if that may be served without its tower."""
    family = family_of(config)
    return family if family and (family.optional_tower or not family.supports_images) else None


def reason_for_transformers(settings: EngineConfig, config: ModelConfig) -> str | None:
    """Why the native decoder is not even tried, if it is not."""
    if is_gguf(config.folder):
        if settings.model_impl == "transformers":
            raise EngineError("model_impl cannot be transformers for a GGUF file")
        return None
    if settings.model_impl != "auto":
        return "model_impl is transformers" if settings.model_impl == "transformers" else None
    family = FAMILIES.get(str(config.fields.get("model_type")))
    needs_native = settings.devices_per_replica > 1 or settings.speculate == "mtp"
    if family and not family.is_default and not needs_native:
        return "model_impl is not native"
    return None


def refuse_native_only(settings: EngineConfig, reason: str) -> None:
    """For a model that runs through transformers for this `reason`."""
    if names := settings.native_only_settings:
        raise EngineError(f"{reason}, and {names[0]} needs a native model")


def check_8_bit_weights(loader: WeightLoader) -> None:
    """Refuse `quantize_activations` where it would do nothing, or cannot be done."""
    values, device = (weight.value for weight in loader.weights), loader.ops.device
    formats = {each.format for each in values if isinstance(each, Matrix) and can_narrow(each)}
    if not formats:
        raise EngineError(
            "quantize_activations needs int8 or fp8 weights without zero points, with a scale "
            "for each row or for each multiple of 128 inputs"
        )
    if "fp8" in formats and device.type == "cuda" and get_device_capability(device) < (8, 9):
        raise EngineError("quantize_activations needs compute capability 8.9 for fp8 weights")


def _pooler(bundle: ModelBundle) -> Pooler:
    """If the pooling files are unsupported, a generating model is served without embeddings."""
    config, model = bundle.config, bundle.model
    if config.task == "score":
        return Pooler(EmbeddingInfo(len(config.labels)))
    try:
        for_embedding = config.task == "embed" or has_pooling_files(config.folder)
        brings_code = "AutoModel" in (config.fields.get("auto_map") or {})
        if for_embedding and brings_code and "code" not in model.identity:
            raise config.refusal(
                "auto_map replaces the usual decoder with code that would not be run, and that may "
                "be bidirectional. If it is causal, set auto_map to null in hf_overrides"
            )
        return read_pooler(config.folder, model.hidden_size)
    except EngineError as error:
        if config.task == "embed":
            raise
        return Pooler(EmbeddingInfo(model.hidden_size, refusal=str(error)))
