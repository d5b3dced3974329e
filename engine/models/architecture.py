"""A model's config.json, read as the few numbers that define its decoder."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from engine.errors import EngineError
from engine.models.files import read_json
from engine.models.rope import Rope, rope_settings
from engine.validation import checked

Positive = Annotated[int, Meta(gt=0)]
Width = Annotated[int, Meta(gt=0, multiple_of=16)]

# What the decoder assumes. A config that says otherwise is refused.
_ASSUMED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "quantization_config": None,
}


class Architecture(msgspec.Struct, frozen=True, omit_defaults=True):
    """All of this enters page keys. A new field needs a default, so that old keys stay valid."""

    vocab_size: Positive
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive
    head_dim: Annotated[Width, Meta(le=256)]
    rope: Rope
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False


class ModelConfig(NamedTuple):
    architecture: Architecture
    context: int
    dtype: str
    """What the weights were saved as, if the config says."""


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    config = {name: value for name, value in read_json(path).items() if value is not None}
    try:
        architecture = _llama(config)
        context = checked(config.get("max_position_embeddings", 2048), int)
    except (ValueError, TypeError) as error:
        raise EngineError(f"{path}: {error}") from None
    return ModelConfig(architecture, context, config.get("dtype") or config.get("torch_dtype", ""))


def _llama(config: dict[str, Any]) -> Architecture:
    if config.get("model_type") != "llama":
        raise ValueError(f"model_type {config.get('model_type')!r} is not supported, only 'llama'")
    for name, assumed in _ASSUMED.items():
        if config.get(name, assumed) != assumed:
            raise ValueError(f"{name} {config[name]!r} is not supported")
    heads = config.get("num_attention_heads") or 1
    implied = {"num_key_value_heads": heads, "head_dim": config.get("hidden_size", 0) // heads}
    architecture = checked(implied | config | {"rope": rope_settings(config)}, Architecture)
    if heads % architecture.num_key_value_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    return architecture
