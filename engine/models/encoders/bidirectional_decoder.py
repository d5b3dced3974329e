"""A native decoder whose attention runs in both directions, as EmbeddingGemma's does."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from torch import Tensor

from engine.models.architecture import Architecture
from engine.models.attention import Attention
from engine.models.config import ModelConfig
from engine.models.decoder import Decoder
from engine.models.decoder_layer import DecoderLayer
from engine.models.encoders.encoder import EncoderInputs, TextEncoder, rotated_heads
from engine.models.families import NotNative, parse_config
from engine.models.mixer import RopeTable
from engine.models.mlp import Mlp
from engine.models.model import ModelInputs, Regions
from engine.models.vision_families import find_prefixes
from engine.models.weight_loader import WeightLoader
from engine_kernels.encoder_ops import BidirectionalHeads
from engine_kernels.metadata import TokenGroups

_CAUSAL_ONLY = "experts", "latent", "recurrent", "gemma4", "attention_gate", "attention_sinks"


@dataclass(frozen=True)
class BidirectionalDecoderConfig:
    arch: Architecture
    """Its `window` is the number of positions on each side of a token."""
    context: int
    vocab_size: int
    hidden_size: int
    parameters: int

    def build(self, loader: WeightLoader, length: int, num_labels: int) -> "BidirectionalDecoder":
        return BidirectionalDecoder(self.arch, loader, length)


def parse_decoder(config: ModelConfig, length: int | None) -> BidirectionalDecoderConfig:
    needs = f"{config.bidirectional_setting} needs bidirectional attention"
    try:
        arch, context = parse_config(config, config.fields, length)
    except NotNative as error:
        raise config.refusal(f"{needs}, which only native decoders have: {error}") from None
    features = {name: getattr(arch, name) for name in _CAUSAL_ONLY}
    features |= {"longrope": arch.rope.short_divisors, "mrope": arch.rope.mrope_section}
    features["a scoring head"] = config.task == "score"
    for name in filter(features.get, features):
        raise config.refusal(f"{needs}, which is not served in a decoder with {name}")
    if config.fields.get("use_bidirectional_attention"):
        if config.fields["model_type"] != "gemma3_text":
            raise config.refusal(
                "use_bidirectional_attention is a setting of gemma3_text. For another family, set "
                "it to false in hf_overrides, and is_causal to false for bidirectional attention"
            )
        arch = msgspec.structs.replace(arch, window=arch.window // 2)  # it counts both sides
    sizes = arch.vocab_size, arch.hidden_size, arch.parameters
    return BidirectionalDecoderConfig(arch, context, *sizes)


class BidirectionalDecoder(TextEncoder):
    def __init__(self, arch: Architecture, loader: WeightLoader, length: int) -> None:
        names = find_prefixes(loader.checkpoint.files, None, arch.names.embedding)
        arch = msgspec.structs.replace(arch, prefix=names.decoder)
        self._decoder = _Decoder(arch, loader, length, head=None)
        loader.checkpoint.skip(f"{names.head}.")

    def forward(self, inputs: EncoderInputs) -> Tensor:
        return self._decoder.forward(ModelInputs(inputs.tokens, inputs.batch, inputs.rows), {})


class _Decoder(Decoder):
    def _load_layers(self, loader: WeightLoader) -> Sequence[DecoderLayer]:
        return [_Layer(self.arch, loader, i) for i in range(self.arch.num_hidden_layers)]


class _Layer(DecoderLayer):
    def _load_parts(self, loader: WeightLoader, module: str) -> tuple[Attention, Mlp]:
        arch = self._arch
        attention = _Attention(arch, loader, f"{module}.{arch.names.attention}", self.index)
        return attention, Mlp(arch, loader, f"{module}.{arch.names.mlp}", arch.intermediate_size)


class _Attention(Attention):
    def __call__(
        self, x: Tensor, regions: Regions, rope: RopeTable, loras: TokenGroups | None
    ) -> Tensor:
        ops, arch, size = self._ops, self._arch, self._arch.head_dim
        qkv = self._qkv(x, loras)
        if self._norms is not None:
            ops.head_norm(qkv, self._norms, arch.rms_norm_eps)
        parts = rotated_heads(ops, qkv, self._heads["k"] * size, size, rope.table, rope.batch)
        heads = BidirectionalHeads(size, self._scale, self._window, arch.attention_softcap)
        return ops.bidirectional_attention(*parts, rope.batch, heads)
