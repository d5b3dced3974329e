"""Progress bars, which belong on a terminal or in a notebook, and never in a log."""

from typing import Any

from tqdm.auto import tqdm


class Progress(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, disable: bool | None = None, **options: Any) -> None:
        options.pop("name", None)  # which huggingface_hub gives to its own bars
        super().__init__(*args, disable=disable or None, **options)
