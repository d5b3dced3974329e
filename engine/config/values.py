"""Reading the settings that are sizes, folders, URLs and secrets."""

import re
from pathlib import Path

from engine.errors import EngineError
from engine_kernels.folders import user_cache
from tiers.cipher import MIN_SECRET_BYTES, NO_CIPHER, AesGcmCipher, PageCipher
from tiers.remote.url import BadUrl, RemoteUrl, parse_url

_MAX_SECRET_BYTES = 4096
_UNITS = {"": 1, "b": 1}
_UNITS |= {
    prefix + ending: 1024**power for power, prefix in enumerate("kmgt", 1) for ending in ("", "ib")
}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}


def disk_cache_folder(setting: str | None) -> Path:
    if setting:
        return Path(setting).expanduser().absolute()
    return user_cache() / "pages"


def remote_url(setting: str) -> RemoteUrl:
    try:
        (url := parse_url(setting)).check_client()
    except BadUrl as error:
        raise EngineError(f"bad setting: remote_cache: {error}") from None
    return url


def read_cipher(key_file: str | None) -> PageCipher:
    """White space around the secret is not part of it, so that an editor cannot change it."""
    if key_file is None:
        return NO_CIPHER
    try:
        with Path(key_file).expanduser().open("rb") as file:
            secret = file.read(_MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise EngineError(f"bad setting: cache_key_file: {error}") from None
    if len(secret) > _MAX_SECRET_BYTES or len(secret := secret.strip()) < MIN_SECRET_BYTES:
        sizes = f"{MIN_SECRET_BYTES} to {_MAX_SECRET_BYTES} bytes"
        raise EngineError(f"bad setting: cache_key_file needs {sizes}: use `openssl rand -hex 32`")
    return AesGcmCipher(secret)


def parse_size(name: str, size: str | int) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(size).lower())
    if not match or match[2] not in _UNITS:
        raise EngineError(f"bad setting: {name}: {size!r} is not a size such as 512MiB, 2GiB or 0")
    return int(float(match[1]) * _UNITS[match[2]])
