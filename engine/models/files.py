"""Finding a model's files, and reading its JSON."""

import json
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from engine.errors import EngineError, InvalidRequest

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.py"]  # .py if trusted
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors", "[0-9]_Dense/model.safetensors"]
_OTHER_FOLDERS = ["[!0-9]*/*"]  # those of sentence-transformers' modules are numbered


def path_of(name: str | PathLike[str]) -> Path:
    """An absolute path. It need not exist, but `exists` and `is_file` will not raise on it."""
    try:
        path = Path(name).expanduser().absolute()
        path.exists()
    except (OSError, RuntimeError) as error:  # the second is for the home of an unknown user
        cause = getattr(error, "strerror", error)
        raise InvalidRequest(f"cannot read {str(name)!r}: {cause}") from None
    return path


def is_gguf(path: Path) -> bool:
    """Whether a model is a GGUF file, and not a folder. Ollama's files have no suffix."""
    with suppress(OSError):
        if path.is_file() and path.suffix != ".gguf":
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return path.is_file()


def locate(
    name: str, weights: bool, revision: str | None = None, download_dir: str | None = None
) -> Path:
    """The folder of a model or its GGUF file, which is downloaded if `name` is a hub id."""
    if (folder := path_of(name)).is_dir() or is_gguf(folder):
        return folder
    repo, has_tag, _ = name.partition(":")
    if repo.endswith(".gguf") and not has_tag:
        raise EngineError(f"there is no GGUF file at {name!r}")
    if folder.exists() or name.startswith(("/", ".", "~")) or repo.count("/") > 1:
        raise EngineError(f"there is no model folder at {name!r}")
    if has_tag:
        from engine.models.gguf.hub import download_gguf  # slow to import

        return download_gguf(name, revision, download_dir)

    from huggingface_hub import snapshot_download  # slow to import

    from engine.models.progress import download_bar

    patterns = _SMALL_FILES + _WEIGHTS * weights
    try:
        with download_bar(name) as bar:
            downloaded = snapshot_download(
                name,
                revision=revision,
                cache_dir=download_dir,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_FOLDERS,
                tqdm_class=bar,
            )
        return Path(downloaded)
    except Exception as error:
        raise EngineError(
            f"{name!r} is not a folder, and cannot be downloaded: {download_failure(error)}"
        ) from None


def download_failure(error: Exception) -> str:
    """The cause in one line. The hub's own first line is only a status, such as 401."""
    from huggingface_hub import errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    for cause in (error, error.__cause__):
        match cause:
            case errors.GatedRepoError():
                return f"it is gated. Ask for access on its page on the hub, then {log_in}"
            case errors.RepositoryNotFoundError():
                return f"the hub has no model of that name. If it is private, {log_in}"
            case errors.RevisionNotFoundError():
                return "it has no such --revision"
            case errors.OfflineModeIsEnabled():
                return "HF_HUB_OFFLINE is set, and it has not been downloaded before"
    return str(error).strip().partition("\n")[0].removeprefix("Got: ")


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    if not isinstance(content := read_json_value(path), dict):
        raise EngineError(f"{path} does not hold a JSON object")
    return content


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # bytes, so that a byte-order mark is understood
    except OSError as error:
        raise EngineError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise EngineError(f"{path} is not valid JSON: {error}") from None
