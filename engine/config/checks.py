"""Checking settings, alone and against each other."""

import os
import re
from typing import Any, TypeVar

import msgspec

from engine.config.settings import EngineConfig, EplbConfig, KVEventsConfig
from engine.config.values import read_cipher, remote_url
from engine.errors import EngineError, InvalidRequest
from engine.validation import checked

T = TypeVar("T")


def make_config(**settings: Any) -> EngineConfig:
    """A config with every setting checked. Paths may be given as `Path`s."""
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
    config = _with_implied(checked_settings(plain, EngineConfig))
    _check_forms(config)
    _check_attention_backend(config)
    _check_speculation(config)
    _check_dp_attention(config)
    _check_parallel(config)
    _check_context_parallel(config)
    _check_replicas(config)
    _check_tower(config)
    checked_settings(config.kv_events_config or {}, KVEventsConfig, "kv_events_config: ")
    read_cipher(config.cache_key_file)
    if config.remote_cache:
        remote_url(config.remote_cache)
    return msgspec.structs.replace(
        config,
        host_cache=config.host_bytes,
        disk_cache=config.disk_bytes,
        image_cache=config.image_bytes,
    )


def checked_settings(settings: dict[str, Any], kind: type[T], within: str = "") -> T:
    for name, value in settings.items():
        # A shell gives this for a variable that is not set. The model is judged by its files.
        if isinstance(value, str) and not value and name != "model":
            raise EngineError(f"bad setting: {within}{name}: it is empty")
    try:
        return checked(settings, kind)
    except InvalidRequest as error:
        raise EngineError(f"bad setting: {within}{error}") from None


def _with_implied(config: EngineConfig) -> EngineConfig:
    if config.enable_dp_attention:  # The host reads how many tokens travel, which no graph can.
        config = msgspec.structs.replace(config, enable_expert_parallel=True, enforce_eager=True)
    if config.cp > 1:  # Alone, it brings its own ranks. Each needs at least 16 tokens of a page.
        tp, page_size = config.tp if config.tp > 1 else config.cp, 16 * config.cp
        config = msgspec.structs.replace(config, tp=tp, page_size=max(config.page_size, page_size))
    return config


def _check_forms(config: EngineConfig) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device := config.device):
        raise EngineError(f"bad setting: device: {device!r} is not auto, cpu, cuda or cuda:N")
    for module in config.lora_modules:
        if not all(module.partition("=")):
            raise EngineError(f"bad setting: lora_modules: {module!r} is not NAME=PATH")


def _check_attention_backend(config: EngineConfig) -> None:
    name = config.attention_backend
    for unmet, needed in (
        (config.deterministic, "--no-deterministic, since its bits depend on the batch"),
        (config.kv_cache_dtype != "auto", "kv_cache_dtype auto, since it reads only 16-bit pages"),
        (config.dtype == "float32", "a dtype of 16 bits"),
        (name == "flash-attn" and config.page_size != 256, "a page_size of 256"),
    ):
        if unmet and name != "triton":
            raise EngineError(f"bad setting: attention_backend {name} needs {needed}")


def _check_speculation(config: EngineConfig) -> None:
    if config.speculate_quantization and config.speculate in ("auto", "off", "ngram", "mtp"):
        raise EngineError("bad setting: speculate_quantization needs speculate to name a model")
    if config.enable_microbatch and config.speculate not in ("auto", "off"):
        raise EngineError("bad setting: enable_microbatch needs speculate off")


def _check_parallel(config: EngineConfig) -> None:
    checked_settings(config.eplb_config or {}, EplbConfig, "eplb_config: ")
    for setting, needed in (
        ("eplb_config", "enable_eplb"),
        ("enable_eplb", "enable_expert_parallel"),
        ("expert_placement", "enable_expert_parallel"),
        ("enable_microbatch", "enable_dp_attention"),
    ):
        if getattr(config, setting) and not getattr(config, needed):
            raise EngineError(f"bad setting: {setting} needs {needed}")
    overlaps = config.enable_sequence_parallel or config.enable_microbatch
    if config.overlap_min_tokens and not overlaps:
        needed = "enable_sequence_parallel or enable_microbatch"
        raise EngineError(f"bad setting: overlap_min_tokens needs {needed}")
    for setting, ranks in (
        ("enable_expert_parallel", "tp"),
        ("enable_sequence_parallel", "tp"),
        ("pp_buffer_stages", "pp"),
    ):
        if getattr(config, setting) and getattr(config, ranks) == 1:
            raise EngineError(f"bad setting: {setting} needs a {ranks} of 2 or more")


def _check_dp_attention(config: EngineConfig) -> None:
    for unmet, needed in (
        (config.tp == 1, "a tp of 2 or more"),
        (config.pp > 1, "a pp of 1"),
        (config.cp > 1, "a cp of 1"),
        (config.enable_sequence_parallel, "enable_sequence_parallel off"),
        (config.prefill_replicas, "prefill_replicas 0"),
    ):
        if unmet and config.enable_dp_attention:
            raise EngineError(f"bad setting: enable_dp_attention needs {needed}")


def _check_context_parallel(config: EngineConfig) -> None:
    if config.tp % config.cp:
        raise EngineError(f"bad setting: cp {config.cp} must divide tp {config.tp}")
    if config.cp > 1 and config.attention_backend != "triton":
        raise EngineError("bad setting: cp needs attention_backend triton")


def _check_tower(config: EngineConfig) -> None:
    if config.mm_encoder_device and config.mm_encoder_tp_mode == "data":
        raise EngineError("bad setting: mm_encoder_device needs mm_encoder_tp_mode first")


def _check_replicas(config: EngineConfig) -> None:
    if config.prefill_replicas >= config.dp:
        raise EngineError("bad setting: prefill_replicas must be less than dp, which counts them")
    for name in ("replica_group", "replica_cpus"):
        if getattr(config, name) is not None and config.distributed_executor_backend != "ray":
            raise EngineError(f"bad setting: {name} needs distributed_executor_backend ray")
