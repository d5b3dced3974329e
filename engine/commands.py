"""The front's side of changes to the core. Internal."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from engine import messages as m
from engine.errors import InvalidRequest

T = TypeVar("T")


class Commands:
    """Keeps `holdings` true, which is what a restarted core goes by."""

    def __init__(self, ask: Callable[..., Awaitable[Any]], holdings: m.Holdings) -> None:
        self.ask = ask
        self.holdings = holdings
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, change: Coroutine[None, None, T]) -> asyncio.Future[T]:
        """Run a change after those before it, and to its end even if its caller leaves."""

        async def in_turn() -> T:
            async with self._one_at_a_time:
                return await change

        task = asyncio.create_task(in_turn())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)

    async def give(self, order: m.Order, param: str | None = None) -> None:
        """Only within a change. `param` is what a refusal is laid to."""
        answer = await self.ask(m.Command, order)
        for name in m.Holdings.__struct_fields__ if answer.holdings else ():
            setattr(self.holdings, name, getattr(answer.holdings, name))
        if answer.error:
            raise InvalidRequest(answer.error, param)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
