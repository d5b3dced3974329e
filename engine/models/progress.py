"""Progress bars, which belong on a terminal or in a notebook, and never in a log."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm.auto import tqdm

_DELAY = 0.1


class Progress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = options.get("disable") or None
        super().__init__(*args, **options)


@contextmanager
def download_bar(name: str) -> Iterator[type[Progress]]:
    """A `tqdm_class` for the hub's client, which by itself draws three bars even for cached files.

    Only the one that counts bytes against a total is drawn, and only if that takes a while.
    """

    class Bar(Progress):
        def __init__(self, *args: Any, **options: Any) -> None:
            layout = options.get("bar_format", "{total_fmt}")
            hidden = options.get("unit") != "B" or "total_fmt" not in layout
            style = {"desc": f"Downloading {name}", "unit": "B", "unit_scale": True}
            timing = {"delay": _DELAY, "mininterval": _DELAY}
            super().__init__(*args, total=options.get("total"), disable=hidden, **style, **timing)
            bars.callback(self.close)  # the client leaves that to the collector

        def refresh(self, *args: Any, **options: Any) -> None:
            if not self.disable and self.n and self.format_dict["elapsed"] >= _DELAY:
                super().refresh(*args, **options)

        def set_description(self, *args: Any, **options: Any) -> None:
            """Keep ours."""

    with ExitStack() as bars:
        yield Bar
