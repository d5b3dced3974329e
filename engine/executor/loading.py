"""From settings and a model folder to a runner that is ready for its first step."""

import os
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import torch

from engine.config import EngineConfig, format_size
from engine.errors import EngineError
from engine.executor.cuda_device import CudaDevice
from engine.executor.device import Device
from engine.executor.inputs import Limits
from engine.executor.runner import Runner
from engine.models.architecture import read_config
from engine.models.checkpoint import RandomWeights, Safetensors
from engine.models.decoder import Decoder
from engine_kernels.ops import Ops
from tiers.keys import root_key

_MAX_PAGES = 1 << 20  # beyond this, a tiny model's bookkeeping would outweigh its pages


class Loaded(NamedTuple):
    device: Device
    runner: Runner
    limits: Limits
    vocab_size: int
    root: bytes
    seconds: dict[str, float]


def load(config: EngineConfig, folder: Path, device: Device | None = None) -> Loaded:
    shape, context, saved_dtype = read_config(folder)
    if (config.max_model_len or 0) > context:
        raise EngineError(f"max_model_len {config.max_model_len} is beyond the model's {context}")
    device = device or open_device(config, saved_dtype)
    ops, max_tokens = device.ops, config.max_num_batched_tokens or device.default_max_tokens
    if (config.max_num_seqs or 0) > max_tokens:
        raise EngineError(
            f"max_num_seqs is more than max_num_batched_tokens, which is {max_tokens}"
        )
    max_sequences = min(config.max_num_seqs or device.default_max_sequences, max_tokens)
    limits = Limits(config.page_size, config.max_model_len or context, max_sequences, max_tokens)

    opened = time.time()
    dummy = config.load_format == "dummy"
    checkpoint = RandomWeights(ops.device, ops.weight_dtype) if dummy else Safetensors(folder)
    model = Decoder(shape, ops, checkpoint, limits.max_model_len)
    identity = {
        "weights": checkpoint.finish(),
        "architecture": msgspec.json.encode(shape, order="sorted").decode(),
        "dtype": str(ops.weight_dtype),
        "kernels": ops.name,
        "layout": model.layout(config.page_size).describe(),
    }
    weighed = time.time()
    runner = _start_runner(config, model, device, limits)
    seconds = {"imports and download": max(0, opened - psutil.Process().create_time())}
    seconds |= {"weights": weighed - opened, "kernels and graphs": time.time() - weighed}
    return Loaded(device, runner, limits, shape.vocab_size, root_key(identity), seconds)


def open_device(config: EngineConfig, saved_dtype: str) -> Device:
    name = config.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and config.kernels != "cpu" else "cpu"
    dtype: str = config.dtype
    if dtype == "auto":
        dtype = "bfloat16" if saved_dtype == "bfloat16" else "float16"
    if name == "cpu":
        from engine.executor.cpu_device import CpuDevice, limit_threads_to_quota

        limit_threads_to_quota()
        return CpuDevice(_backend(config.kernels, torch.device("cpu"), getattr(torch, dtype)))
    where = torch.device("cuda", torch.device(name).index or 0)
    if where.index >= torch.cuda.device_count():
        raise EngineError(f"device {name!r}: torch sees {torch.cuda.device_count()} CUDA devices")
    if torch.cuda.get_device_capability(where) < (8, 0):
        raise EngineError(f"device {name!r}: compute capability 8.0 or later is needed")
    ops = _backend(config.kernels, where, getattr(torch, dtype))
    return CudaDevice(ops, config.gpu_memory_utilization)


def _backend(name: str, where: torch.device, dtype: torch.dtype) -> Ops:
    """Each is imported only if chosen, since Numba and Triton are slow to import."""
    name = where.type if name == "auto" else name
    if name == "reference":
        from engine_kernels.reference import ReferenceOps

        return ReferenceOps(where, dtype)
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and dtype != torch.bfloat16
    if name == "cuda" and (where.type == "cuda" or interpreted):
        from engine_kernels.cuda import CudaOps

        return CudaOps(where, dtype)
    if name == where.type:
        from engine_kernels.cpu import CpuOps

        return CpuOps(where, dtype)
    raise EngineError(f"kernels {name!r} cannot run on device {where.type!r} in {dtype}")


def _start_runner(config: EngineConfig, model: Decoder, device: Device, limits: Limits) -> Runner:
    compute = device.stream("compute")

    def start(page_count: int, tokens: int) -> Runner:
        runner = Runner(model, device, compute, limits, page_count)
        if not config.enforce_eager and device.ops.name != "reference":
            runner.capture_graphs()
        runner.warm_up(min(tokens, limits.max_tokens))
        return runner

    room = device.room_for_pages(lambda: start(1, limits.max_tokens))
    page_bytes = model.layout(limits.page_size).page_bytes
    if config.device_cache_tokens:
        page_count = -(-config.device_cache_tokens // limits.page_size)
    else:
        page_count = min(room // page_bytes, _MAX_PAGES)
    if page_count < 1:
        raise EngineError(f"no memory is left for the KV cache: {format_size(-room)} too little")
    if page_count * page_bytes > device.free_memory():
        need, free = format_size(page_count * page_bytes), format_size(device.free_memory())
        raise EngineError(f"device_cache_tokens needs {need}, and only {free} is free")
    return start(page_count, device.warm_up_tokens)
