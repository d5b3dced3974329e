"""The families that decode by block diffusion. Their layers are those of another family."""

from engine.models.config import Json
from engine.models.families.dense import QWEN_DEFAULTS, qwen3
from engine.models.families.family import Family
from engine.models.families.moe import qwen3_moe


def _without_windows(fields: Json) -> Json:
    if fields.get("windowed_layers"):
        raise ValueError("use_sliding_window is not supported with block diffusion")
    return fields


FAMILIES = {
    "sdar": Family(lambda c: _without_windows(qwen3(c)), QWEN_DEFAULTS | {"head_dim": 128}),
    "sdar_moe": Family(lambda c: _without_windows(qwen3_moe(c)), QWEN_DEFAULTS),
}
