"""Following the device and the host tier, and describing their changes as KV events."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from engine.protocol.core_request import Adapter
from engine.protocol.kv_events import BlockRemoved, BlockStored, KVEvent, Medium
from engine.scheduler.prefix_cache import PrefixCache
from engine.scheduler.sequence import Sequence
from tiers.pool import PagePool


class _Block(NamedTuple):
    parent: bytes
    tokens: list[int]
    adapter: Adapter | None


class KVEventLog:
    """Only the scheduler knows a page's tokens, so the host's is announced once the device has it.

    Other pages of these pools, such as snapshots, are never announced.
    """

    def __init__(self, cache: PrefixCache, host: PagePool | None, wake: Callable[[], None]) -> None:
        """`wake` is called when there are events to `take`."""
        self._host, self._wake, self._page_size = host, wake, cache.page_size
        self._events: list[KVEvent] = []
        self._on_device: dict[bytes, _Block] = {}
        self._on_host: set[bytes] = set()
        cache.on_published = self._on_published
        cache.pool.on_removed = partial(self._on_removed, "GPU")
        if host:
            host.on_added = self._on_added_to_host
            host.on_removed = partial(self._on_removed, "CPU")

    def take(self) -> list[KVEvent]:
        events, self._events = self._events, []
        return events

    def _on_published(self, sequence: Sequence, pages: range) -> None:
        keys, size = sequence.page_hashes.keys, self._page_size
        new = [index for index in pages if keys[index] not in self._on_device]
        for index in new:
            tokens = sequence.tokens[index * size : (index + 1) * size]
            block = _Block(keys[index - 1] if index else b"", tokens, sequence.core_request.adapter)
            self._on_device[keys[index]] = block
            self._stored("GPU", keys[index], block)
        for index in new:
            if self._host and self._host.find(keys[index]) is not None:
                self._on_added_to_host(keys[index])

    def _on_added_to_host(self, key: bytes) -> None:
        if key not in self._on_host and (block := self._on_device.get(key)):
            self._on_host.add(key)
            self._stored("CPU", key, block)

    def _on_removed(self, medium: Medium, key: bytes) -> None:
        if medium == "GPU" and key in self._on_device:
            del self._on_device[key]
        elif medium == "CPU" and key in self._on_host:
            self._on_host.remove(key)
        else:
            return
        match self._events[-1:]:
            case [BlockRemoved(hashes, last_medium)] if last_medium == medium:
                hashes.append(_hash(key))
            case _:
                self._append(BlockRemoved([_hash(key)], medium))

    def _stored(self, medium: Medium, key: bytes, block: _Block) -> None:
        parent, adapter = _hash(block.parent) if block.parent else None, block.adapter
        match self._events[-1:]:
            case [BlockStored() as last] if (last.medium, last.block_hashes[-1]) == (
                medium,
                parent,
            ):
                last.block_hashes.append(_hash(key))
                last.token_ids += block.tokens
            case _:
                number, name = (adapter.number + 1, adapter.name) if adapter else (None, None)
                page = [_hash(key)], parent, block.tokens.copy(), self._page_size
                self._append(BlockStored(*page, number, medium, name))

    def _append(self, event: KVEvent) -> None:
        if not self._events:
            self._wake()
        self._events.append(event)


def _hash(key: bytes) -> int:
    return int.from_bytes(key[-8:])
