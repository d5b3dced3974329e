"""Publishing KV events over ZeroMQ, as vLLM does, for routers that know what each server holds."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from engine.config import KVEventsConfig
from engine.errors import EngineError
from engine.protocol.kv_events import AllBlocksCleared, KVEvent, KVEventBatch
from engine.scheduler.kv_events import KVEventLog
from engine.scheduler.prefix_cache import PrefixCache
from tiers.host.tier import HostTier

_END_OF_REPLAY = (-1).to_bytes(8, signed=True)


@contextlib.asynccontextmanager
async def publishing_events(
    config: KVEventsConfig | None, rank: int, cache: PrefixCache, host: HostTier | None
) -> AsyncIterator[None]:
    """`rank` is vLLM's data-parallel rank, which is added to the ports."""
    if config is None:
        yield
        return
    try:  # an optional dependency
        import zmq.asyncio
    except ImportError:
        raise EngineError('kv_events_config needs: pip install ".[events]" in a clone') from None
    with contextlib.ExitStack() as stack:
        stack.callback((context := zmq.asyncio.Context()).destroy, linger=0)
        publisher = _Publisher(config, rank, context.socket(zmq.XPUB))
        try:
            loops = publisher.open(context.socket(zmq.ROUTER))
        except zmq.ZMQError as error:
            raise EngineError(f"kv_events_config: {error}") from None
        for loop in loops:
            stack.callback(asyncio.create_task(loop()).cancel)

        def wake() -> None:
            asyncio.get_running_loop().call_soon(lambda: publisher.publish(log.take()))

        log = KVEventLog(cache, host.pool if host and host.caching else None, wake)
        yield


class _Publisher:
    """It never waits: ZeroMQ drops what a subscriber is too slow to take."""

    def __init__(self, config: KVEventsConfig, rank: int, socket: Any) -> None:
        self._config, self._rank, self._socket = config, rank, socket
        self._numbers = itertools.count()
        self._sent = deque[tuple[int, bytes]](
            maxlen=config.buffer_steps if config.replay_endpoint else 0
        )

    def open(self, replay: Any) -> list[Any]:
        """Returns the coroutine functions that must run."""
        self._replay, self._socket.hwm = replay, self._config.hwm
        endpoint = _for_rank(self._config.endpoint, self._rank)
        listens = "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")
        (self._socket.bind if listens else self._socket.connect)(endpoint)
        if not self._config.replay_endpoint:
            return [self._greet]
        replay.hwm = 2 * self._config.buffer_steps
        replay.bind(_for_rank(self._config.replay_endpoint, self._rank))
        return [self._greet, self._answer_replays]

    def publish(self, events: list[KVEvent]) -> None:
        number = next(self._numbers)
        payload = msgspec.msgpack.encode(KVEventBatch(time.time(), events, self._rank))
        self._sent.append((number, payload))
        if not self._socket.closed:
            self._socket.send_multipart([self._config.topic.encode(), number.to_bytes(8), payload])

    async def _greet(self) -> None:
        """The first subscriber may still count on the pages of a core that this one replaced."""
        await self._socket.recv()
        self.publish([AllBlocksCleared()])
        while True:
            await self._socket.recv()

    async def _answer_replays(self) -> None:
        while True:
            match await self._replay.recv_multipart():
                case [client, _, start]:
                    missed = [pair for pair in self._sent if pair[0] >= int.from_bytes(start[-8:])]
                    for number, payload in missed:
                        await self._replay.send_multipart(
                            [client, b"", number.to_bytes(8), payload]
                        )
                    await self._replay.send_multipart([client, b"", _END_OF_REPLAY, b""])


def _for_rank(endpoint: str, rank: int) -> str:
    address, _, port = endpoint.rpartition(":")
    if rank and endpoint.startswith("tcp://"):
        return f"{address}:{int(port) + rank}"
    return f"{endpoint}_dp{rank}" if rank else endpoint
