"""What the cache has gained and lost, in the form of vLLM's KV events."""

from typing import Literal

import msgspec

Medium = Literal["GPU", "CPU"]


class _Event(msgspec.Struct, tag=True, array_like=True):
    pass


class BlockStored(_Event):
    """Consecutive pages of one sequence."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: Medium
    lora_name: str | None


class BlockRemoved(_Event):
    block_hashes: list[int]
    medium: Medium


class AllBlocksCleared(_Event):
    pass


KVEvent = BlockStored | BlockRemoved | AllBlocksCleared


class KVEventBatch(msgspec.Struct, array_like=True):
    ts: float
    events: list[KVEvent]
    data_parallel_rank: int
