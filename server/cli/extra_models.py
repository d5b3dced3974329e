"""Starting the models of `--extra-models` beside the main one."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Mapping

from msgspec.structs import replace

from engine.config import EngineConfig, make_config
from engine.errors import EngineError
from engine.frontend.primary import PrimaryFrontend
from engine.frontend.startup import open_frontend
from engine.models.files import path_of

_INHERITED = (
    "download_dir trust_remote_code device kernels deterministic enforce_eager "
    "gpu_memory_utilization max_queued max_queued_tokens step_timeout otlp_traces_endpoint "
    "disk_cache_dir cache_key_file"
)
# The budgets of the host and disk tiers stay the main model's.
_DEFAULTS = {"device_cache_tokens": 8192, "host_cache": 0, "disk_cache": 0}


def extra_configs(
    entries: list[str], main: EngineConfig, main_names: list[str]
) -> dict[str, EngineConfig]:
    """By name. An entry is MODEL, NAME=MODEL, or JSON with `model`, `name` and any settings."""
    configs: dict[str, EngineConfig] = {}
    taken = {*main_names, *(module.partition("=")[0] for module in main.lora_modules)}
    inherited = {name: getattr(main, name) for name in _INHERITED.split()}
    for entry in entries:
        try:
            settings = _settings(entry)
            name = settings.pop("name", None) or settings.get("model")
            config = make_config(**inherited | _DEFAULTS | settings)
            if not isinstance(name, str) or name in taken:
                raise EngineError(f"{name!r} cannot be its name: give each model a name of its own")
        except EngineError as error:
            raise EngineError(f"extra_models: {entry}: {error}") from None
        taken.add(name)
        configs[name] = config
    return configs


def _settings(entry: str) -> dict[str, object]:
    if entry.lstrip().startswith("{"):
        try:
            return {key.replace("-", "_"): value for key, value in json.loads(entry).items()}
        except ValueError as error:
            raise EngineError(f"this is not JSON: {error}") from None
    name, _, model = entry.partition("=")
    if not entry:
        raise EngineError("it is empty")
    is_named = model and not path_of(entry).exists()  # a folder's name may have = in it
    return {"name": name, "model": model} if is_named else {"model": entry}


@contextlib.asynccontextmanager
async def open_models(
    main: EngineConfig, extras: Mapping[str, EngineConfig]
) -> AsyncIterator[tuple[PrimaryFrontend, dict[str, PrimaryFrontend]]]:
    """The main model starts last, so that its page pool is sized from the memory that is left."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(name: str) -> PrimaryFrontend:
            try:
                return await stack.enter_async_context(open_frontend(extras[name], name))
            except EngineError as error:
                raise EngineError(f"extra_models: {name}: {error}") from None

        # All must have ended before one's error unwinds the stack.
        started = await asyncio.gather(*map(start, extras), return_exceptions=True)
        others, share = {}, main.gpu_memory_utilization
        for name, frontend in zip(extras, started, strict=True):
            if isinstance(frontend, BaseException):
                raise frontend
            others[name] = frontend
            share -= frontend.core.gpu_memory_share * (frontend.config.device == main.device)
        if share <= 0:
            raise EngineError("extra_models take all of gpu_memory_utilization")
        main = replace(main, gpu_memory_utilization=share)
        yield await stack.enter_async_context(open_frontend(main)), others
