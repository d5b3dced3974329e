"""Embeddings that replace tokens: those of a tower, of prompt adapters, and `prompt_embeds`."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.models.adapters.lora_manager import LoRAManager
from engine.protocol.chunk import Chunk
from engine.protocol.core_request import Media
from engine.worker.batch_layout import BatchLayout
from engine.worker.devices.device import Device
from engine.worker.model_loader import ModelBundle

log = logging.getLogger("kvtier")


def has_inputs_embeds(chunk: Chunk) -> bool:
    return bool(chunk.core_request.media) and chunk.start < chunk.core_request.media[-1].end


class InputsEmbeds:
    """A tower's embeddings come with the chunk, so no step waits for a tower or for the disk."""

    def __init__(self, device: Device, bundle: ModelBundle, lora_manager: LoRAManager) -> None:
        self._device, self._lora_manager = device, lora_manager
        self._hidden_size = bundle.model.hidden_size
        self._width = bundle.tower.width if bundle.tower else self._hidden_size

    def gather(self, layout: BatchLayout, errors: dict[int, str]) -> tuple[Tensor, Tensor] | None:
        """The step's rows and their embeddings. A request that fails is named in `errors`."""
        found: list[tuple[np.ndarray, Tensor]] = []
        for row, chunk in layout.chunk_rows:
            if has_inputs_embeds(chunk) and chunk.request_id not in errors:
                shift = layout.first_token(row) - chunk.start
                try:
                    found += [self._place(at + shift, rows) for at, rows in self._within(chunk)]
                except Exception as error:  # so that it fails only this request
                    log.exception("A prompt could not be embedded")
                    errors[chunk.request_id] = f"the prompt could not be embedded: {error}"
        if not found:
            return None
        rows, values = zip(*found, strict=True)
        return self._device.upload(np.concatenate(rows)), torch.cat(values)

    def lookahead(self, layout: BatchLayout) -> Tensor | None:
        """`Batch.lookahead`, if the step has an image whose tokens attend in both directions."""
        runs = []
        for row, chunk in layout.chunk_rows:
            spans = (s for m in chunk.core_request.media if m.bidirectional for s in m.spans)
            for start, count in spans:
                if 0 < (end := start + count - chunk.start) <= len(chunk.tokens):
                    runs.append((layout.first_token(row) + end, min(count, end)))
        if not runs:
            return None
        ahead = np.zeros(layout.shape.tokens, np.int32)
        for end, count in runs:
            ahead[end - count : end] = np.arange(count)[::-1]
        return self._device.upload(ahead)

    def _within(self, chunk: Chunk) -> Iterator[tuple[int, Tensor]]:
        """Each run of embeddings in the chunk, with its first position."""
        dtype, end = self._device.ops.activation_dtype, chunk.start + len(chunk.tokens)
        for part in chunk.embedded:
            yield (
                part.start,
                torch.frombuffer(bytearray(part.data), dtype=dtype).view(part.count, -1),
            )
        for media in chunk.core_request.media:
            before = 0
            for start, count in () if media.needs_tower else media.spans:
                first, last = max(0, chunk.start - start), min(count, end - start)
                if first < last:
                    rows = self._given(media, chunk)[before + first : before + last]
                    if rows.shape != (last - first, self._hidden_size):
                        raise ValueError(f"{tuple(rows.shape)} values for {last - first} tokens")
                    yield start + first, rows
                before += count

    def _given(self, media: Media, chunk: Chunk) -> Tensor:
        if media.kind == "adapter" and chunk.core_request.adapter:
            return self._lora_manager.prompt_of(chunk.core_request.adapter)
        values = torch.frombuffer(bytearray(media.data), dtype=torch.float32)
        return values.view(-1, self._hidden_size)

    def _place(self, first_row: int, embeddings: Tensor) -> tuple[np.ndarray, Tensor]:
        ops, (count, width) = self._device.ops, embeddings.shape
        values = embeddings.to(ops.device, ops.activation_dtype)
        values = F.pad(values, (0, self._width - width))  # only images have deepstack features
        return np.arange(first_row, first_row + count, dtype=np.int32), values
