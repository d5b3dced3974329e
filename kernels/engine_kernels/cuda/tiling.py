"""How attention is cut into programs for a given chip. Fixed rules, in place of autotuning."""

from dataclasses import dataclass
from functools import cache

import torch

MAX_WAYS = 64


# Triton's own versions of these two cost microseconds a call, which every launch would pay.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@dataclass(frozen=True, slots=True)
class Chip:
    capability: int
    processors: int

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        if device.type != "cuda":
            # Triton's interpreter: an H100's tiles, on a chip that small batches can fill.
            return cls(90, processors=4)
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)


@dataclass(frozen=True, slots=True)
class Tile:
    """One program scores `rows` (token, query head) pairs against `keys` keys at a time."""

    rows: int
    keys: int
    warps: int
    stages: int = 5
    """Triton divides the stages between a block's page numbers and the keys that they lead to.
    With fewer than five, a block is awaited as soon as it is requested, and nothing overlaps."""


@dataclass(frozen=True, slots=True)
class Split:
    """A tile's keys go to at most `ways` programs, in runs of at least `shortest`."""

    ways: int
    shortest: int


# By head size, rounded up. The portable tiles fit in 99 KiB of shared memory, the least
# that any chip since Ampere has.
_HOPPER_PREFILL = {64: Tile(128, 64, 4), 128: Tile(128, 128, 8), 256: Tile(128, 32, 8)}
_PORTABLE_PREFILL = {64: Tile(128, 64, 8), 128: Tile(128, 64, 8), 256: Tile(64, 16, 4)}


@cache
def prefill_tile(chip: Chip, head_size: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return Tile(32, 16, 8, stages=1)  # Exact products cannot use the matrix units.
    tiles = _HOPPER_PREFILL if chip.capability == 90 else _PORTABLE_PREFILL
    return tiles[max(power_of_two(head_size), 64)]


@cache
def decode_tile(group: int, head_size: int, dtype: torch.dtype) -> Tile:
    """Small enough that several programs share a processor and hide each other's waits."""
    rows = max(power_of_two(group), 16)
    if dtype == torch.float32:
        return Tile(rows, 16, 8, stages=1)
    return Tile(rows, 64 if head_size <= 128 else 32, 4)


def prefill_split(chip: Chip, programs: int) -> Split:
    """Split only to occupy idle processors, as when a short prompt follows a long cached one."""
    return Split(min(max(chip.processors // programs, 1), MAX_WAYS), shortest=512)


def decode_split(chip: Chip, programs: int) -> Split:
    """Split even a batch that fills the chip, or its longest sequence would finish alone."""
    ways = min(max(ceil_div(16 * chip.processors, programs), 2), MAX_WAYS)
    return Split(ways, shortest=128 if programs < chip.processors else 512)
