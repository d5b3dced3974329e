"""Embeddings for an image's or a clip's tokens: from memory, from disk, or from the encoder."""

import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.multimodal.blocks import InBlocks, Pause
from engine.multimodal.encoder_cache import EncoderCache
from engine.protocol.towers import Embedded, TowerInput, embedded_within, last_page_spans
from tiers.keys import page_key, salted_key

if TYPE_CHECKING:  # transformers is slow to import
    from engine.multimodal.encoders import Encoder

RunKey = tuple[bytes, int]


class CachedTower:
    """A vision or audio tower, with an LRU cache of embeddings in host memory.

    The newest entry stays even if it exceeds the limit, since the next question may be about it.
    One thread may `encode` while others `look_up`.
    """

    def __init__(self, encoder: "Encoder", settings: EngineConfig, width: int, length: int) -> None:
        self._encoder, self._length, self.placement = encoder, length, encoder.placement
        self.width = width * (1 + encoder.deepstack_layers)
        """Of a token's row: its embedding, and then any deepstack features."""
        self._dtype = self.placement.decoder_ops.activation_dtype
        self._page_size, self._capacity = settings.page_size, settings.image_bytes
        self._runs: OrderedDict[RunKey, Tensor] = OrderedDict()
        self._held = 0
        self._root = b""
        self._lock = threading.Lock()
        self._disk = EncoderCache(settings) if settings.has_disk else None

    def set_root(self, root: bytes) -> None:
        """Call this with the model's root key at start, and after every weight update."""
        if root != self._root:
            self._root, self._runs, self._held = root, OrderedDict(), 0

    def clear(self) -> None:
        """Forget what is in memory, and let no write land after the disk tier is cleared."""
        with self._lock:
            self._runs, self._held = OrderedDict(), 0
            if self._disk:
                self._disk.cancel_writes()

    def flush(self) -> None:
        """Wait until the embeddings that are being written have reached the disk."""
        if self._disk:
            self._disk.flush()

    @torch.no_grad()
    def profile_run(self) -> None:
        """Take the most memory that the tower ever will from the decoder's device."""
        if self.placement.shares_device:
            with InBlocks(self.placement.ops.device, lambda: None):
                self._encoder.profile_run(self._length)

    def look_up(self, wanted: TowerInput) -> list[Embedded] | None:
        """The embeddings, if they need no encoder. This may wait for the disk."""
        runs = self._in_memory(wanted)
        if all(rows is not None for rows in runs.values()):
            return self._from_runs(wanted, {run: x for run, x in runs.items() if x is not None})
        tail = list(last_page_spans(wanted.media, self._page_size).values())
        if not (self._disk and tail and wanted.start >= tail[0][0]):
            return None
        starts, counts = zip(*tail, strict=True)
        rows = self._disk.read(self._tail_key(wanted, sum(counts)), sum(counts), self.width)
        if rows is None:
            return None
        self._store_tail(wanted, rows)  # which delays its eviction
        return _cut_to(wanted, dict(zip(starts, rows.to(self._dtype).split(counts), strict=True)))

    @torch.no_grad()
    def encode(self, wanted: TowerInput, pause: Pause) -> list[Embedded]:
        """Compute the runs that are not in memory. `pause` may wait, or raise to give up."""
        known, media = self._in_memory(wanted), wanted.media
        runs = {run: rows for run, rows in known.items() if rows is not None}
        if missing := [run for run in known if run not in runs]:
            with self.placement.as_current_device(), InBlocks(self.placement.ops.device, pause):
                for run, rows in zip(missing, self._encoder.encode(media, missing), strict=True):
                    if rows.shape != (count := media.spans[run][1], self.width):
                        raise ValueError(f"{tuple(rows.shape)} values for {count} tokens")
                    runs[run] = rows.to("cpu", self._dtype).contiguous()
                    self._keep(wanted, run, runs[run])
        return self._from_runs(wanted, runs)

    def _shared_key(self, wanted: TowerInput) -> bytes:
        return page_key(salted_key(self._root, wanted.cache_salt), (), wanted.media.digest)

    def _memory_key(self, wanted: TowerInput) -> bytes:
        """What a request may not store goes under a key that later requests do not share."""
        shared, seed = self._shared_key(wanted), wanted.private_seed
        return shared if seed is None else page_key(shared, (), b"%d" % seed)

    def _tail_key(self, wanted: TowerInput, count: int) -> bytes:
        return page_key(self._shared_key(wanted), (count,))

    def _tail_to_store(self, wanted: TowerInput) -> dict[int, tuple[int, int]]:
        has_end = wanted.runs[-1] == len(wanted.media.spans) - 1
        stores = self._disk and has_end and wanted.private_seed is None
        return last_page_spans(wanted.media, self._page_size) if stores else {}

    def _store_tail(self, wanted: TowerInput, rows: Tensor) -> None:
        with self._lock:
            if self._disk and wanted.private_seed is None:
                self._disk.write(self._tail_key(wanted, len(rows)), rows, wanted.cache_salt)

    def _from_runs(self, wanted: TowerInput, runs: dict[int, Tensor]) -> list[Embedded]:
        if tail := self._tail_to_store(wanted):
            self._store_tail(wanted, torch.cat([runs[r][-n:] for r, (_, n) in tail.items()]))
        return _cut_to(wanted, {wanted.media.spans[run][0]: runs[run] for run in wanted.runs})

    def _in_memory(self, wanted: TowerInput) -> dict[int, Tensor | None]:
        """Each run that is needed, for the prompt or for the disk."""
        key, needed = self._memory_key(wanted), {*wanted.runs, *self._tail_to_store(wanted)}
        with self._lock:
            for run in needed:
                if (key, run) in self._runs:
                    self._runs.move_to_end((key, run))
            return {run: self._runs.get((key, run)) for run in sorted(needed)}

    def _keep(self, wanted: TowerInput, run: int, rows: Tensor) -> None:
        with self._lock:
            self._runs[self._memory_key(wanted), run] = rows
            self._held += rows.nbytes
            while self._held > self._capacity and len(self._runs) > 1:
                self._held -= self._runs.popitem(last=False)[1].nbytes


def _cut_to(wanted: TowerInput, rows_at: dict[int, Tensor]) -> list[Embedded]:
    parts = [
        Embedded(start, len(rows), rows.flatten().view(torch.uint8).numpy().data)
        for start, rows in rows_at.items()
    ]
    return embedded_within(parts, wanted.start, sum(wanted.media.spans[wanted.runs[-1]]))
