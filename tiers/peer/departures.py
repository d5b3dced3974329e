"""The pages that steps are computing for another replica, and how many of their layers are done."""

import asyncio
from collections.abc import AsyncIterator, Callable, Container, Sequence
from contextlib import asynccontextmanager
from itertools import takewhile

from tiers.pages import Placement


class Departure:
    """One step's pages: the place of each key on the device."""

    def __init__(self, pages: dict[bytes, Placement]) -> None:
        self.pages = pages
        self.done_bytes = 0
        """In every page, the bytes before this offset have been computed."""
        self.reading = asyncio.Lock()


class Departures:
    """The worker reports its steps here, and the peer server reads from them. Not for threads."""

    def __init__(self) -> None:
        self.on_progress: Callable[[Container[bytes]], None] = lambda keys: None
        self._steps: list[Departure] = []

    def begin(self, pages: dict[bytes, Placement]) -> Departure:
        self._steps.append(departure := Departure(pages))
        return departure

    def advance(self, departure: Departure, done_bytes: int) -> None:
        departure.done_bytes = done_bytes
        self.on_progress(departure.pages)

    async def end(self, departure: Departure) -> None:
        """Await this before the step's result, which may let its pages go to another request."""
        self._steps.remove(departure)
        async with departure.reading:
            departure.pages = {}

    @asynccontextmanager
    async def hold(
        self, keys: Sequence[bytes], start: int
    ) -> AsyncIterator[tuple[list[Placement], int]]:
        """The device pages of the leading keys and their `done_bytes`, if that is past `start`."""
        step = next((step for step in self._steps if keys and keys[0] in step.pages), None)
        if step is None or step.done_bytes <= start:
            yield [], start
            return
        async with step.reading:
            leading = takewhile(step.pages.__contains__, keys)
            yield [step.pages[key] for key in leading], step.done_bytes
