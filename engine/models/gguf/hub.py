"""Downloading `REPO:Q4_K_M`: one GGUF file of a repository, or all the parts of a split one."""

import glob
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download

from engine.errors import EngineError
from engine.models.files import download_failure
from engine.models.gguf.header import SPLIT
from engine.models.progress import download_bar

_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)


def download_gguf(name: str, revision: str | None, download_dir: str | None) -> Path:
    repo, _, tag = name.partition(":")
    where: dict[str, Any] = {"revision": revision, "cache_dir": download_dir}
    try:
        parts = choose_file(_list_files(repo, where), tag)
        patterns = list(map(glob.escape, parts))
        with download_bar(name) as bar:
            folder = snapshot_download(repo, allow_patterns=patterns, tqdm_class=bar, **where)
    except Exception as error:
        raise EngineError(f"{name!r} cannot be downloaded: {download_failure(error)}") from None
    return Path(folder, parts[0])


def choose_file(files: list[str], tag: str) -> list[str]:
    """The parts of the file whose name ends in `tag`, or is `tag`."""
    models = defaultdict(list)
    for file in sorted(files):
        if file.endswith(".gguf") and not _NOT_A_MODEL.search(file):
            models[SPLIT.sub("", file).removesuffix(".gguf")].append(file)
    wanted = re.escape(SPLIT.sub("", tag).removesuffix(".gguf"))
    # Q4_K_M means the plain file where there is a UD-Q4_K_M beside it.
    for pattern in (rf"^{wanted}$", rf"(?<!-UD)[-._/]{wanted}$", rf"[-._/]{wanted}([-.]|$)"):
        found = [model for model in models if re.search(pattern, model, re.IGNORECASE)]
        if len(found) == 1:
            return models[found[0]]
        if found:
            raise EngineError(f"several files match: name one of {_listed(found)} after the colon")
    raise EngineError(f"it has only {_listed(list(models))}" if models else "it has no GGUF file")


def _listed(models: list[str]) -> str:
    return ", ".join(f"{model}.gguf" for model in models)


def _list_files(repo: str, where: dict[str, Any]) -> list[str]:
    """Offline, they are those of earlier downloads."""
    try:
        return list_repo_files(repo, revision=where["revision"])
    except Exception:
        with suppress(OSError):
            folder = snapshot_download(repo, local_files_only=True, allow_patterns=[], **where)
            if cached := [str(path.relative_to(folder)) for path in Path(folder).rglob("*.gguf")]:
                return cached
        raise
