"""The native model families. Each module here describes a group of them, in its `FAMILIES`.

A family's function says how it differs from Llama. A new kind of difference also needs a field in
`architecture.py`, and its use in the decoder, a mixer or the MLP.
"""

from engine.errors import EngineError
from engine.models.architecture import Architecture
from engine.models.config import Json, ModelConfig
from engine.models.families import dense, diffusion, gemma4, hybrid, moe, qwen3_vl
from engine.models.families.family import pick
from engine.models.rope import rope_settings
from engine.validation import checked

FAMILIES = {
    **dense.FAMILIES,
    **moe.FAMILIES,
    **hybrid.FAMILIES,
    **qwen3_vl.FAMILIES,
    **gemma4.FAMILIES,
    **diffusion.FAMILIES,
}

_LLAMA = {"rope_theta": 1e4, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
_COMMON = f"{_SIZES} num_key_value_heads head_dim rms_norm_eps tie_word_embeddings"


class NotNative(EngineError):
    """No family describes this model, though transformers may run it."""


def parse_config(config: ModelConfig, fields: Json, length: int | None) -> tuple[Architecture, int]:
    """The architecture and context length that `fields` define. `length` is `max_model_len`."""
    if not (family := FAMILIES.get(str(fields.get("model_type")))):
        raise NotNative(f"model_type {fields.get('model_type')!r} has no native description")
    c = _LLAMA | family.defaults | fields
    c = {name: value for name, value in c.items() if value is not None}
    try:
        heads = c["num_attention_heads"]
        implied = {"num_key_value_heads": heads, "head_dim": c["hidden_size"] // heads}
        own = family.parse_config(c)
        rope = own.get("rope") or rope_settings(c, length)
        arch = checked(implied | pick(c, _COMMON) | own | {"rope": rope}, Architecture)
        context = checked(c["max_position_embeddings"], int)
    except KeyError as error:
        raise config.refusal(f"the field {error} is missing") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise NotNative(*config.refusal(error).args) from None
    if arch.rope.rope_type == "yarn":  # a config often still gives the context from before it
        context = max(context, int(arch.rope.original_max_position_embeddings * arch.rope.factor))
    return arch, context
