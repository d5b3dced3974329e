"""Which device and which ranks run the tower, and in what precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.models.quantization import rounding
from engine.models.shard import Shard
from engine_kernels.ops import Ops


class TowerPlacement(NamedTuple):
    ops: Ops
    """Not the decoder's, since the tower runs on another thread."""
    decoder_ops: Ops
    quantization: str | None
    on_this_rank: bool

    @property
    def shares_device(self) -> bool:
        return self.on_this_rank and self.ops.device == self.decoder_ops.device

    @property
    def identity(self) -> dict[str, str]:
        """What enters the keys of image and audio pages. With no flag set, that is nothing."""
        fields = {}
        if self.quantization:
            fields["tower quantization"] = f"rounding {rounding.VERSION}: {self.quantization}"
        if self.ops.device.type != self.decoder_ops.device.type:
            fields["tower device"] = f"{self.ops.device.type} {self.ops.activation_dtype}"
        return fields

    def as_current_device(self) -> AbstractContextManager[object]:
        """Triton launches on the thread's current GPU."""
        device = self.ops.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def place_tower(settings: EngineConfig, decoder_ops: Ops, shard: Shard) -> TowerPlacement:
    on_all_ranks = settings.mm_encoder_tp_mode == "data" or settings.enable_dp_attention
    on_this_rank = on_all_ranks or shard.rank == 0
    device = _device(settings.mm_encoder_device) or decoder_ops.device
    if device.type == "cuda" and on_this_rank and device.index >= torch.cuda.device_count():
        name, count = settings.mm_encoder_device, torch.cuda.device_count()
        raise EngineError(f"mm_encoder_device {name!r}: torch sees {count} CUDA devices")
    if not on_this_rank and device.type == decoder_ops.device.type:
        device = decoder_ops.device  # so that this rank does not open that GPU
    ops = _ops(device, decoder_ops)
    return TowerPlacement(ops, decoder_ops, settings.mm_encoder_quantization, on_this_rank)


def refuse_tower_flags(settings: EngineConfig, summary: str) -> None:
    """For a model that is served without a tower. `summary` says how it is served."""
    for name in ("mm_encoder_quantization", "mm_encoder_device"):
        if getattr(settings, name):
            raise EngineError(f"{name} needs a vision or audio tower, and this is {summary}")


def _device(name: str | None) -> torch.device | None:
    return torch.device("cuda:0" if name == "cuda" else name) if name else None


def _ops(device: torch.device, decoder: Ops) -> Ops:
    """Each backend is imported only if chosen, since Numba and Triton are slow to import."""
    dtype, alike = decoder.weight_dtype, device.type == decoder.device.type
    if not alike and dtype == torch.float16:
        dtype = torch.bfloat16  # a CPU's activations are float32, where some towers need the range
    if alike and decoder.name == "reference":
        from engine_kernels.reference import ReferenceOps

        return ReferenceOps(device, dtype)
    if device.type == "cuda" or (alike and decoder.name != "cpu"):
        from engine_kernels.cuda import CudaOps

        return CudaOps(device, dtype)
    from engine_kernels.cpu import CpuOps

    threads = decoder.threads if isinstance(decoder, CpuOps) else None
    return CpuOps(device, dtype, threads=threads)
