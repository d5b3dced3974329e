"""Starting a worker: load the model, size the KV cache, capture graphs and warm up."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from engine.config import EngineConfig, disk_cache_folder
from engine.errors import EngineError
from engine.models.config import read_config
from engine.models.layout import ROUTED_EXPERTS
from engine.models.shard import UNSHARDED, Shard
from engine.multimodal.placement import refuse_tower_flags
from engine.multimodal.tower import CachedTower
from engine.protocol.messages import STEPS_IN_FLIGHT
from engine.protocol.model_info import ModelInfo
from engine.worker.block_diffusion import BlockRunner, for_diffusion, read_diffusion
from engine.worker.cache_layout import CacheLayout, choose_layout
from engine.worker.control import WorkerControl
from engine.worker.devices.device import Device, Stream
from engine.worker.devices.selection import open_device
from engine.worker.input_batch import BatchLimits
from engine.worker.model_loader import ModelBundle, ModelLoader
from engine.worker.model_runner import ModelRunner, RunnerConfig
from engine.worker.spec_decode.loading import load_proposer, with_room_for_drafts
from engine.worker.spec_decode.network_proposer import NetworkProposer
from engine.worker.spec_decode.ranks import make_speculator
from engine.worker.spec_decode.speculator import SpeculatorBase
from engine.worker.warmup import warm_up
from engine.worker.weight_updates import WeightUpdater
from engine_kernels.ops import UnsupportedModel
from tiers.sizes import format_size

_MAX_STATE_SHARE = 1 / 6
_MAX_PAGES = 1 << 20  # beyond this, a tiny model's bookkeeping would outweigh its pages


class LoadedWorker(NamedTuple):
    device: Device
    runner: ModelRunner
    limits: BatchLimits
    control: WorkerControl
    root: bytes
    """The root key of the model as its files have it, before any weight update."""
    model_info: ModelInfo
    summary: str
    seconds: dict[str, float]
    speculator: SpeculatorBase | None = None
    tower: CachedTower | None = None
    drafter: NetworkProposer | None = None
    """The proposer, if it has pages of its own for the tiers."""


def load(
    settings: EngineConfig,
    folder: Path,
    device: Device | None = None,
    shard: Shard = UNSHARDED,
    make_control: Callable[..., WorkerControl] = WorkerControl,
) -> LoadedWorker:
    config = read_config(folder, settings.hf_overrides)
    device = device or open_device(settings, config)
    sequences, tokens = largest_batch(settings, device)
    diffusion = read_diffusion(settings, config, tokens)

    began = time.time()
    room = device.free_memory() * shard.world_size
    bundle = ModelLoader(settings, config, device.ops, room, shard).open()
    depth = settings.pipeline_depth
    if diffusion:
        settings, bundle = for_diffusion(settings, bundle, diffusion)
    if not bundle.tower:
        refuse_tower_flags(settings, bundle.summary)
    sharing, in_flight = not settings.disable_cascade_attn, max(STEPS_IN_FLIGHT, depth)
    batch = sequences, max(tokens, bundle.image_span)
    limits = BatchLimits(settings.page_size, bundle.length, *batch, sharing, in_flight)
    layout = choose_layout(
        bundle.model, shard, settings.page_size, bundle.length, bundle.image_span
    )
    if layout.snapshot_pages:
        limits = _with_room_for_state(limits, layout, settings, device, shard)
    proposer, bundle = load_proposer(settings, bundle, device, limits)
    is_stored = settings.has_disk or settings.remote_cache
    cache_dir = disk_cache_folder(settings.disk_cache_dir) if is_stored else None
    weights = WeightUpdater(bundle, settings.page_size, cache_dir)

    loaded = time.time()
    compute, rows = device.stream("compute"), limits
    if proposer:
        proposer.start(compute)
        rows = with_room_for_drafts(limits, device, has_state=layout.snapshot_pages > 0)
    runner = _start_runner(bundle, RunnerConfig(settings, device, rows, 1, layout), compute)
    if proposer:
        proposer.attach(runner, lambda: weights.root)

    drafter = proposer if isinstance(proposer, NetworkProposer) else None
    return LoadedWorker(
        device=device,
        runner=runner,
        limits=limits,
        control=make_control(runner, weights, proposer),
        root=weights.root,
        model_info=_model_info(settings, bundle, layout),
        summary=_summary(settings, bundle, device, drafts=bool(proposer)),
        seconds={
            "imports and download": max(0, began - psutil.Process().create_time()),
            "weights": loaded - began,
            "kernels and graphs": time.time() - loaded,
        },
        speculator=make_speculator(proposer, runner) if proposer else None,
        tower=bundle.tower,
        drafter=drafter if drafter and drafter.caches_pages else None,
    )


@contextmanager
def loading_errors() -> Iterator[None]:
    """Report a model that is too large, or that the kernels cannot serve, as a refusal."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise EngineError(f"the model does not fit in memory: {error}".partition("\n")[0]) from None
    except UnsupportedModel as error:
        raise EngineError(str(error)) from None


def largest_batch(settings: EngineConfig, device: Device) -> tuple[int, int]:
    """The most sequences in a step, and the most tokens."""
    tokens = settings.max_num_batched_tokens or device.default_max_tokens
    if (settings.max_num_seqs or 0) > tokens:
        raise EngineError(f"max_num_seqs is more than max_num_batched_tokens, which is {tokens}")
    return min(settings.max_num_seqs or device.default_max_sequences, tokens), tokens


def _with_room_for_state(
    limits: BatchLimits, layout: CacheLayout, settings: EngineConfig, device: Device, shard: Shard
) -> BatchLimits:
    """Each running request has a slot of state. By default those take a bounded share of memory."""
    slot_bytes = layout.snapshot_pages * layout.device_page_bytes
    fitting = min(shard.all_gather_object(device.free_memory() // slot_bytes, int))
    if not settings.max_num_seqs:
        fitting = max(1, int(fitting * _MAX_STATE_SHARE))
    elif settings.max_num_seqs > fitting:
        each = format_size(slot_bytes)
        raise EngineError(f"max_num_seqs must be under {fitting}: a request's state takes {each}")
    return replace(limits, max_sequences=min(limits.max_sequences, fitting))


def _start_runner(bundle: ModelBundle, trial: RunnerConfig, compute: Stream) -> ModelRunner:
    """Build the runner with as many pages as fit, which a GPU finds by a profile run."""
    kind = BlockRunner if bundle.diffusion else ModelRunner

    def profile_run() -> ModelRunner:
        runner = warm_up(kind(bundle, trial, compute), trial.limits.max_tokens)
        if bundle.tower:
            bundle.tower.profile_run()  # as in service, its memory is not the compute stream's
        return runner

    page_count = _page_count(bundle, trial, trial.device.kv_cache_budget(profile_run))
    runner = kind(bundle, trial._replace(page_count=page_count), compute)
    return warm_up(runner, trial.device.warm_up_tokens)


def _page_count(bundle: ModelBundle, config: RunnerConfig, room: int) -> int:
    """The number of device pages, which is the same on all ranks."""
    settings, shard, free = config.settings, bundle.loader.shard, config.device.free_memory()
    parts = len(config.cache_layout.tables)
    page_bytes = parts * config.cache_layout.device_page_bytes
    if settings.device_cache_tokens:
        count = -(-settings.device_cache_tokens * settings.cp // settings.page_size)
    else:
        count = min(*shard.all_gather_object(room // page_bytes, int), _MAX_PAGES // parts)
    if count < 1:
        lack = max(shard.all_gather_object(page_bytes - room, int))
        raise EngineError(f"no memory is left for the KV cache: {format_size(lack)} too little")
    if count * page_bytes > free:
        need = format_size(count * page_bytes)
        raise EngineError(f"device_cache_tokens needs {need}, and only {format_size(free)} is free")
    return count * parts


def _model_info(settings: EngineConfig, bundle: ModelBundle, layout: CacheLayout) -> ModelInfo:
    routed = any(region.name.startswith(ROUTED_EXPERTS) for region in layout.whole.regions)
    pad = bundle.config.text.get("pad_token_id")
    return ModelInfo(
        hidden_size=bundle.model.hidden_size,
        task=bundle.config.task,
        labels=bundle.config.labels,
        has_experts=any(bundle.loader.shard.all_gather_object(routed, bool)),
        supports_images=bundle.tower is not None,
        pipelined=settings.pp > 1,
        short_rope=bundle.model.short_rope,
        embedding=bundle.pooler.info,
        pad_token_id=pad if isinstance(pad, int) else None,
        cache_group=layout.group,
        diffusion=bundle.diffusion,
    )


def _summary(settings: EngineConfig, bundle: ModelBundle, device: Device, drafts: bool) -> str:
    ops, published = device.ops, bundle.config.fields.get("quantization_config")
    weights = published["quant_method"] if published else settings.quantization or ops.weight_dtype
    kinds = f"{weights} weights, {ops.kv_format or ops.kv_dtype} KV".replace("torch.", "")
    summary = f"{bundle.summary}; {ops.name} kernels on {device.description}, {kinds}"
    proposer = "ngram" if settings.speculate == "auto" else settings.speculate
    return f"{summary}, drafts by {proposer}" if drafts else summary
