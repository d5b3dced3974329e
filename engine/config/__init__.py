"""The engine's settings: what they are, how their values are read, and how they are checked."""

from engine.config.checks import checked_settings, make_config
from engine.config.settings import EngineConfig, EplbConfig, KVEventsConfig, Size, about
from engine.config.values import disk_cache_folder, parse_size, read_cipher, remote_url

__all__ = [
    "EngineConfig",
    "EplbConfig",
    "KVEventsConfig",
    "Size",
    "about",
    "checked_settings",
    "disk_cache_folder",
    "make_config",
    "parse_size",
    "read_cipher",
    "remote_url",
]
