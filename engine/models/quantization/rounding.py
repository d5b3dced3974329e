"""Quantizing a float weight, quickly and to the same codes on every machine."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.weights import Format, Quantized

VERSION = 1
"""In page keys. Raise it whenever a weight would get other codes or scales."""

_LARGEST_FP8 = 448.0
_CHUNK = 1 << 17  # numbers that stay in the cache through several passes


def _by_channel(format: Format, limit: float, weight: Tensor) -> Quantized:
    return _round(format, weight, _magnitudes(weight)[:, None] / limit, weight.shape[1])


def _fp8_blocks(weight: Tensor, size: int = 128) -> Quantized:
    rows = torch.stack([_magnitudes(columns) for columns in weight.split(size, 1)], dim=1)
    blocks = F.pad(rows, (0, 0, 0, -len(rows) % size)).unflatten(0, (-1, size)).amax(1)
    scales = blocks.repeat_interleave(size, 0)[: len(rows)] / _LARGEST_FP8
    return _round("fp8", weight, scales, min(size, weight.shape[1]))


def _int4(weight: Tensor, group: int = 32) -> Quantized:
    from engine_kernels.cpu.fitting import fit_scales  # Numba is slow to import

    weight, group = weight.to("cpu", torch.float32).contiguous(), min(group, weight.shape[1])
    # The search passes over NaN, which must reach the scales to be noticed.
    scales = fit_scales(weight, group).half().float() + 0 * weight.sum(1, keepdim=True)
    return _round("int4", weight, scales, group)


def _magnitudes(weight: Tensor) -> Tensor:
    return torch.cat([rows.float().abs().amax(1) for rows in weight.split(_chunk_rows(weight))])


def _chunk_rows(weight: Tensor) -> int:
    return max(1, _CHUNK // weight.shape[1]) if weight.is_cpu else len(weight)


def _round(format: Format, weight: Tensor, scales: Tensor, group: int) -> Quantized:
    """Each weight's nearest code under these scales."""
    inputs, dtype = weight.shape[1], torch.float8_e4m3fn if format == "fp8" else torch.int8
    codes = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    divisors = scales.masked_fill(scales == 0, 1)[..., None]
    low, high = {"int4": (-8, 7), "int8": (-127, 127), "fp8": (-_LARGEST_FP8, _LARGEST_FP8)}[format]
    chunks = (whole.split(_chunk_rows(weight)) for whole in (weight, divisors, codes))
    for rows, by, into in zip(*chunks, strict=True):
        padded = F.pad(rows, (0, -inputs % group)) if inputs % group else rows
        steps = (padded.float().unflatten(1, (-1, group)) / by).clamp_(low, high)
        into.copy_((steps if format == "fp8" else steps.round_()).flatten(1)[:, :inputs])
    return Quantized(format, codes, scales, group)


METHODS: dict[str, Callable[[Tensor], Quantized]] = {
    "int8": partial(_by_channel, "int8", 127.0),
    "int4": _int4,
    "fp8": partial(_by_channel, "fp8", _LARGEST_FP8),
    "fp8-block": _fp8_blocks,
}
