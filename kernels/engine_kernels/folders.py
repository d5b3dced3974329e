"""Where kvtier keeps what outlives a run. The front imports this, so it needs no tensor library."""

import os
from pathlib import Path


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvtier"
