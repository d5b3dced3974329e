"""What a run reports."""

from typing import NamedTuple


class Finding(NamedTuple):
    """A figure, and the bounds that it must keep, if it has any."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def failed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        wanted = "".join(f" ({k} {round(v, 2):,})" for k, v in bounds.items() if v is not None)
        if wanted and self.at_least == self.at_most:
            wanted = f" (must be {self.at_most:,})"
        verdict = "FAIL" if self.failed else "ok" if wanted else ""
        return f"{verdict:4} {self.name}: {round(self.value, 2):,}{wanted} {self.detail}".rstrip()
