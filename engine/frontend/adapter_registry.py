"""The loaded adapters, by name. The core knows them only by number and content."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from engine.errors import EngineError, InvalidRequest, UnknownModel
from engine.frontend.commands import CommandQueue
from engine.models.files import locate
from engine.protocol import messages as m
from engine.protocol.core_request import Adapter


@dataclass(eq=False)
class AdapterLease:
    """Keeps an adapter loaded in the core. The registry and each request that uses it hold one."""

    adapter: Adapter


class Adapters:
    """What a request needs to know of them."""

    def __init__(self) -> None:
        self._leases: dict[str, AdapterLease] = {}

    @property
    def names(self) -> list[str]:
        return list(self._leases)

    def lease(self, name: str, param: str = "adapter") -> AdapterLease:
        if name not in self._leases:
            raise UnknownModel(f"no adapter named {name!r} is loaded", param, "model_not_found")
        return self._leases[name]


class AdapterRegistry(Adapters):
    def __init__(self, commands: CommandQueue) -> None:
        super().__init__()
        self.on_change: list[Callable[[], None]] = []
        self._commands = commands
        self._numbers = itertools.count()
        self._closed = False

    async def load_all(self, modules: list[str]) -> None:
        for module in modules:
            name, _, path = module.partition("=")
            try:
                await self.load(name, path)
            except InvalidRequest as error:
                raise EngineError(f"lora_modules: {module!r}: {error}") from None

    async def load(self, name: str, path: str, replace: bool = False) -> None:
        """`path` is a folder or a hub id."""
        if not (name and path and name.isprintable()):
            raise InvalidRequest("an adapter needs a printable name and a path", "lora_name")
        try:
            folder = await asyncio.to_thread(locate, path, True)
        except EngineError as error:
            raise InvalidRequest(str(error), "lora_path") from None
        await self._commands.start(self._load(name, str(folder), replace))

    def unload(self, name: str) -> None:
        self.lease(name, "lora_name")
        del self._leases[name]
        self._changed()

    def close(self) -> None:
        self._closed = True

    async def _load(self, name: str, folder: str, replace: bool) -> None:
        if name in self._leases and not replace:
            raise InvalidRequest(f"an adapter named {name!r} is already loaded", "lora_name")
        number = next(self._numbers)
        adapter = Adapter(number, folder, name=name)
        await self._commands.execute(m.LoadAdapter(adapter), "lora_path")
        self._leases[name] = lease = AdapterLease(self._commands.worker_state.adapters[number])
        loop = asyncio.get_running_loop()
        weakref.finalize(lease, self._on_lease_dropped, loop, number).atexit = False
        self._changed()

    def _changed(self) -> None:
        for listener in self.on_change:
            listener()

    def _on_lease_dropped(self, loop: asyncio.AbstractEventLoop, number: int) -> None:
        """Called on whichever thread dropped the last reference."""
        if not self._closed:
            loop.call_soon_threadsafe(lambda: self._commands.start(self._free(number)))

    async def _free(self, number: int) -> None:
        self._commands.worker_state.adapters.pop(number, None)
        with contextlib.suppress(EngineError):  # a core that is down comes back without it
            await self._commands.execute(m.UnloadAdapter(number))
