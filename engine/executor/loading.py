"""From settings and a model folder to a runner that is ready for its first step."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from engine.config import EngineConfig, format_size
from engine.errors import EngineError
from engine.executor.cuda_device import CudaDevice
from engine.executor.device import Device
from engine.executor.inputs import Limits
from engine.executor.inserts import Inserts
from engine.executor.runner import Runner
from engine.executor.speculation.drafter import Drafter
from engine.executor.speculation.opening import open_drafter, with_room_for_drafts
from engine.executor.speculation.speculator import Speculator
from engine.executor.steward import Steward
from engine.messages import STEPS_IN_FLIGHT, ModelFacts
from engine.models.adapters.bank import Bank
from engine.models.config import read_config
from engine.models.layout import ROUTES
from engine.models.opening import Opened, open_model
from engine.models.shard import WHOLE, Shard
from engine.models.updates import LiveWeights
from engine_kernels.ops import Ops
from engine_kernels.weights import Format

_MAX_PAGES = 1 << 20  # beyond this, a tiny model's bookkeeping would outweigh its pages


class Loaded(NamedTuple):
    device: Device
    runner: Runner
    limits: Limits
    steward: Steward
    root: bytes
    """Of the model as its files have it."""
    facts: ModelFacts
    summary: str
    seconds: dict[str, float]
    speculator: Speculator | None = None


def load(
    config: EngineConfig,
    folder: Path,
    device: Device | None = None,
    shard: Shard = WHOLE,
    make_steward: Callable[..., Steward] = Steward,
) -> Loaded:
    model_config = read_config(folder, config.hf_overrides)
    device = device or open_device(config, model_config.dtype)
    ops, max_tokens = device.ops, config.max_num_batched_tokens or device.default_max_tokens
    if (config.max_num_seqs or 0) > max_tokens:
        raise EngineError(
            f"max_num_seqs is more than max_num_batched_tokens, which is {max_tokens}"
        )
    max_sequences = min(config.max_num_seqs or device.default_max_sequences, max_tokens)

    began = time.time()
    opened = open_model(config, model_config, ops, device.free_memory() * shard.devices, shard)
    sharing, in_flight = not config.disable_cascade_attn, max(STEPS_IN_FLIGHT, config.pp)
    limits = Limits(config.page_size, opened.length, max_sequences, max_tokens, sharing, in_flight)
    drafter, opened = open_drafter(config, model_config, opened, device, limits)
    rows = with_room_for_drafts(limits, device) if drafter else limits
    weights, layout = LiveWeights(opened.loader), opened.model.layout(config.page_size)
    identity = opened.model.identity | {
        "dtype": str(ops.weight_dtype),
        "kernels": ops.name,
        "layout": shard.describe(layout),
    }
    narrowed = {"quantization": opened.loader.source.quantizer.identity, "kv": ops.kv_format}
    identity |= {name: value for name, value in narrowed.items() if value}

    weighed = time.time()
    bank = Bank(opened.loader, opened.model.hidden_size, config.max_loras)
    inserts = Inserts(device, opened.model.hidden_size, bank, opened.tower)
    graphs = opened.model.capturable and not config.enforce_eager and ops.name != "reference"
    runner = _start_runner(config, opened, device, rows, bank, inserts, graphs, drafter)
    steward = make_steward(device, runner, weights, bank, inserts, identity, graphs, drafter)
    speculator = Speculator(drafter, rows.max_sequences) if drafter else None

    seconds = {"imports and download": max(0, began - psutil.Process().create_time())}
    seconds |= {"weights": weighed - began, "kernels and graphs": time.time() - weighed}
    routed = any(region.name.startswith(ROUTES) for region in layout.regions)
    facts = ModelFacts(
        hidden_size=opened.model.hidden_size,
        task=model_config.task,
        labels=model_config.labels,
        has_experts=any(shard.gather(routed, bool)),
        sees=opened.tower is not None,
        pipelined=config.pp > 1,
    )
    kinds = f"{config.quantization or ops.weight_dtype} weights, {ops.kv_format or ops.kv_dtype} KV"
    summary = f"{opened.summary}; {ops.name} kernels on {device.description}, {kinds}"
    drafting = "ngram" if config.speculate == "auto" else config.speculate
    summary = summary.replace("torch.", "") + f", drafts by {drafting}" * bool(drafter)
    return Loaded(
        device, runner, limits, steward, steward.root, facts, summary, seconds, speculator
    )


def open_device(config: EngineConfig, saved_dtype: str) -> Device:
    name = config.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and config.kernels != "cpu" else "cpu"
    dtype: str = config.dtype
    if dtype == "auto":
        dtype = "bfloat16" if saved_dtype == "bfloat16" else "float16"
    kv_format = None if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    kinds = getattr(torch, dtype), kv_format
    if name == "cpu":
        from engine.executor.cpu_device import CpuDevice, limit_threads_to_quota

        limit_threads_to_quota()
        sharers = config.dp
        if config.distributed_executor_backend == "mp":  # Ray gives each its own threads
            sharers *= config.devices_per_replica
            torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
        ops = _backend(config.kernels, torch.device("cpu"), *kinds)
        return CpuDevice(ops, sharers)
    where = torch.device("cuda", torch.device(name).index or 0)
    if where.index >= torch.cuda.device_count():
        raise EngineError(f"device {name!r}: torch sees {torch.cuda.device_count()} CUDA devices")
    if torch.cuda.get_device_capability(where) < (8, 0):
        raise EngineError(f"device {name!r}: compute capability 8.0 or later is needed")
    ops = _backend(config.kernels, where, *kinds)
    return CudaDevice(ops, config.gpu_memory_utilization)


def _backend(name: str, where: torch.device, dtype: torch.dtype, kv_format: Format | None) -> Ops:
    """Each is imported only if chosen, since Numba and Triton are slow to import."""
    name = where.type if name == "auto" else name
    if name == "reference":
        from engine_kernels.reference import ReferenceOps

        return ReferenceOps(where, dtype, kv_format)
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and dtype != torch.bfloat16
    if name == "cuda" and (where.type == "cuda" or interpreted):
        from engine_kernels.cuda import CudaOps

        return CudaOps(where, dtype, kv_format)
    if name == where.type:
        from engine_kernels.cpu import CpuOps

        return CpuOps(where, dtype, kv_format)
    raise EngineError(f"kernels {name!r} cannot run on device {where.type!r} in {dtype}")


def _start_runner(
    config: EngineConfig,
    opened: Opened,
    device: Device,
    limits: Limits,
    bank: Bank,
    inserts: Inserts,
    graphs: bool,
    drafter: Drafter | None,
) -> Runner:
    model, compute = opened.model, device.stream("compute")
    if drafter:
        drafter.start(compute)

    def start(page_count: int, tokens: int) -> Runner:
        runner = Runner(model, device, compute, limits, page_count, bank, inserts)
        if graphs:
            runner.capture_graphs()
        runner.warm_up(min(tokens, limits.max_tokens))
        return runner

    def rehearse() -> Runner:
        runner = start(1, limits.max_tokens)
        if opened.tower:
            compute(opened.tower.rehearse).result()
        return runner

    room = device.room_for_pages(rehearse)
    page_bytes = model.layout(limits.page_size).page_bytes
    if config.device_cache_tokens:
        page_count = -(-config.device_cache_tokens // limits.page_size)
    else:
        page_count = min(*opened.loader.shard.gather(room // page_bytes, int), _MAX_PAGES)
    if page_count < 1:
        lack = max(opened.loader.shard.gather(page_bytes - room, int))
        raise EngineError(f"no memory is left for the KV cache: {format_size(lack)} too little")
    if page_count * page_bytes > device.free_memory():
        need, free = format_size(page_count * page_bytes), format_size(device.free_memory())
        raise EngineError(f"device_cache_tokens needs {need}, and only {free} is free")
    return start(page_count, device.warm_up_tokens)
