"""Progress bars, which belong on a terminal or in a notebook, and never in a log."""

from typing import Any

from tqdm.auto import tqdm


class Progress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # which huggingface_hub gives to its own bars
        options["disable"] = options.get("disable") or None
        super().__init__(*args, **options)
