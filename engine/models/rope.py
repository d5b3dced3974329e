"""Rotary position embeddings."""

import math
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor


class Rope(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    rope_theta: float
    rope_type: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def table(self, positions: int, head_size: int) -> Tensor:
        """[positions, head_size]: cosines, then sines."""
        # Angles are rounded to float32 as they were in training.
        frequencies = 1.0 / self.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)
        if self.rope_type == "linear":
            frequencies /= self.factor
        elif self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * frequencies / math.tau
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            frequencies = torch.lerp(frequencies / self.factor, frequencies, kept.clamp(0, 1))
        angles = torch.outer(torch.arange(positions).float(), frequencies).double()
        return torch.cat([angles.cos(), angles.sin()], dim=1).float()


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Rope`, from a config in the old spelling or the new."""
    settings = {"rope_theta": config.get("rope_theta", 10000.0)}
    settings |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    if kind := settings.pop("type", None):
        settings.setdefault("rope_type", kind)
    if settings.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    return settings
