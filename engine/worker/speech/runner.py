"""Running Whisper's steps. Each window has a slot: fixed pages for its sound and its text."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models.whisper import DecoderInputs
from engine.protocol.core_request import CoreRequest
from engine.protocol.messages import Submit
from engine.protocol.speech import FRAMES_PER_POSITION, SpeechWindow
from engine.worker.devices.device import Device, Graph
from engine.worker.speech.alignment import head_scores, row_starts
from engine.worker.speech.decoding import WindowDecoding
from engine.worker.speech.loading import SpeechBundle
from engine_kernels.metadata import Batch
from engine_kernels.ops import ceil_div
from tiers.sizes import format_size

_PAGE_SIZE = 16
_DEFAULT_SLOTS, _DEFAULT_MEMORY_SHARE = 16, 1 / 8
_MIN_STEP_TOKENS = 64
_STEPS_PER_RUN = 8  # so that the hop between threads is not paid for each token
_PADDING = 0, 0, -1, 0, 0, 0, 0

Row = tuple[int, ...]
"""A token, its position and KV slot, then the length and first page of its text and its sound."""


class SpeechRunner:
    def __init__(self, bundle: SpeechBundle, device: Device, max_num_seqs: int | None) -> None:
        self._model, self.info, self._device = bundle.model, bundle.info, device
        self.compute = device.stream("compute")
        self.steps = self.computed_tokens = 0
        config, ops = bundle.model.config, device.ops
        self._positions = config.max_source_positions
        self._sound_pages = ceil_div(self._positions, _PAGE_SIZE)
        self._slot_pages = self._sound_pages + ceil_div(config.max_target_positions, _PAGE_SIZE)
        page_bytes = 2 * _PAGE_SIZE * config.d_model * ops.kv_dtype.itemsize
        self.slots = _slot_count(
            max_num_seqs, config.decoder_layers * self._slot_pages * page_bytes, device
        )
        count = self.slots * self._slot_pages
        shape = count, config.decoder_attention_heads, 2, _PAGE_SIZE, config.head_size
        self._pages = [
            device.allocate_pages(count, page_bytes).view(ops.kv_dtype).view(shape)
            for _ in range(config.decoder_layers)
        ]
        self._max_tokens = max(self.slots, _MIN_STEP_TOKENS)
        most_rows = max(self._max_tokens, config.max_target_positions)
        self._counting = torch.arange(
            max(count, most_rows + 1, self._positions), dtype=torch.int32, device=ops.device
        )
        self._rows = self._counting.new_zeros(len(_PADDING), ceil_div(most_rows, 16) * 16)
        self._graphs: dict[int, Graph] = {}

    def warm_up(self, capture: bool) -> None:
        """Capture the decoder for each batch size, and compile the kernels."""
        self._write([], self._max_tokens)
        for size in reversed(self._device.graph_sizes(self._max_tokens) if capture else []):
            decode = partial(self._model.decode, self._inputs(size), self._pages)
            self._graphs[size] = self._device.capture(decode)
        info = self.info
        silence = SpeechWindow(bytes(4 * info.window_frames * info.mel_bins), info.window_frames)
        request = Submit(0, [info.start] * 4, CoreRequest(speech=silence))
        self.run([WindowDecoding(request, 0, info)])
        self.steps = self.computed_tokens = 0

    def run(self, windows: Sequence[WindowDecoding]) -> None:
        """Encode the new windows, and take a few steps or until one ends. Call it on `compute`."""
        with self._device.span("kvtier.step"):
            for window in windows:
                if len(window.tokens) == 1 and not window.num_computed_tokens:
                    self._encode(window)
            for _ in range(_STEPS_PER_RUN):
                self._step(windows)
                if any(window.finish_reason for window in windows):
                    break
            for window in windows:
                if window.finish_reason and window.encoded is not None:
                    window.token_starts = self._align(window, window.encoded)

    def _encode(self, window: WindowDecoding) -> None:
        upload, positions = self._device.upload, self._counting[: self._positions]
        starts = upload(np.array([0, self._positions], np.int32))
        batch = Batch(
            positions=positions,
            slots=positions + window.slot * self._slot_pages * _PAGE_SIZE,
            query_starts=starts,
            lengths=starts[1:],
            page_starts=starts[:0],
            pages=starts[:0],
            decodes=0,
            longest_query=self._positions,
        )
        features = upload(np.frombuffer(bytearray(window.window.features), np.float32))
        encoded = self._model.encode(features.view(-1, self.info.mel_bins), batch, self._pages)
        if window.window.align:
            window.encoded = encoded.clone()  # a graph may write to the memory of any activation

    def _step(self, windows: Sequence[WindowDecoding]) -> None:
        """Every window gets a token, and prompts share what is left of the budget."""
        rows: list[Row] = []
        sampling: dict[int, WindowDecoding] = {}
        spare = self._max_tokens - len(windows)
        for window in windows:
            start = window.num_computed_tokens
            tokens = window.tokens[start : start + 1 + spare]
            rows += self._rows_of(window.slot, tokens, start)
            spare -= len(tokens) - 1
            window.num_computed_tokens += len(tokens)
            if window.num_computed_tokens == len(window.tokens):
                sampling[len(rows) - 1] = window
        size = min((size for size in self._graphs if size >= len(rows)), default=len(rows))
        self._write(rows, size)
        sampled = self._device.upload(np.array([*sampling] or [0], np.int32))
        with self._device.ops.deferred():
            graph = self._graphs.get(size)
            states = graph() if graph else self._model.decode(self._inputs(size), self._pages)
            logits = self._model.logits(states, sampled)
        for window, own in zip(sampling.values(), logits.float().cpu().numpy(), strict=False):
            window.advance(own)
        self.steps += 1
        self.computed_tokens += len(rows)

    def _align(self, window: WindowDecoding, encoded: Tensor) -> list[int]:
        """Run the text again without timestamps. A token starts where the row before it attends."""
        info, config = self.info, self._model.config
        text = [entry.token_id for entry in window.reply if entry.token_id < info.end]
        if not text:
            return []
        opening = window.prompt[window.prompt.index(info.start) :]
        rows = self._rows_of(window.slot, [*opening, info.no_timestamps, *text], 0)
        self._write(rows, len(rows))
        queries: list[Tensor] = []
        self._model.decode(self._inputs(len(rows)), self._pages, queries)
        heard = encoded[: ceil_div(window.window.frames, FRAMES_PER_POSITION)]
        scores = torch.zeros(len(rows), len(heard), device=heard.device)
        for layer, head in info.alignment_heads:
            own = slice(head * config.head_size, (head + 1) * config.head_size)
            keys = self._model.cross_keys(heard, layer)[:, own].float()
            scores += head_scores(queries[layer][:, own].float(), keys, config.median_filter_width)
        return row_starts(scores[len(opening) :].cpu().numpy())

    def _rows_of(self, slot: int, tokens: list[int], start: int) -> list[Row]:
        sound = slot * self._slot_pages
        text = sound + self._sound_pages
        return [
            (token, at, text * _PAGE_SIZE + at, at + 1, text, self._positions, sound)
            for at, token in enumerate(tokens, start)
        ]

    def _write(self, rows: list[Row], size: int) -> None:
        padded = np.array(rows + [_PADDING] * (size - len(rows)), np.int32)
        self._rows[:, :size] = self._device.upload(padded.ravel()).view(size, -1).T

    def _inputs(self, size: int) -> DecoderInputs:
        tokens, positions, slots, *tables = self._rows[:, :size]
        starts = self._counting[: size + 1]
        text, cross = (
            Batch(positions, slots, starts, lengths, first_pages, self._counting, size, 1)
            for lengths, first_pages in (tables[:2], tables[2:])
        )
        return DecoderInputs(tokens, text, cross)


def _slot_count(asked: int | None, slot_bytes: int, device: Device) -> int:
    fitting = device.free_memory() // slot_bytes
    if (asked or 1) > fitting:
        each = format_size(slot_bytes)
        raise EngineError(f"max_num_seqs: memory has room for {fitting} windows of {each} each")
    return asked or max(1, min(_DEFAULT_SLOTS, int(fitting * _DEFAULT_MEMORY_SHARE)))
