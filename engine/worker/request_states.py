"""The running requests' records on the device, and the host's copy from which they are updated."""

import enum
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
import xxhash

from engine.protocol.chunk import Chunk
from engine.protocol.core_request import LogitsParams
from engine.protocol.messages import StepPlan
from engine.worker.devices.device import Device
from engine.worker.sample.filters import filters_in_torch
from engine_kernels.requests import NUM_FIELDS, Field

_NO_PARAMS = LogitsParams()


class Needs(enum.IntFlag):
    """What a request's rows need besides a forward pass and plain sampling."""

    NOTHING = 0
    PROCESSING = enum.auto()
    LOGPROBS = enum.auto()
    MASK = enum.auto()
    TORCH = enum.auto()
    """A filter or a kind of logprobs that has no kernel."""
    ROUTED_EXPERTS = enum.auto()


class RequestStates:
    """Everything here is by request index. A chunk sets a record, and decodes only add pages."""

    def __init__(
        self, device: Device, size: int, page_size: int, max_model_len: int, tables: int = 1
    ) -> None:
        self._device, self.page_size, self._max_model_len = device, page_size, max_model_len
        self.table_size = -(-max_model_len // page_size)
        self.record_size = NUM_FIELDS + tables * self.table_size
        self._records = np.zeros((size, self.record_size), np.int32)
        self.table = torch.tensor(self._records, device=device.ops.device)
        self.page_tables = self._records[:, NUM_FIELDS : NUM_FIELDS + self.table_size]
        """Those of full attention."""
        self.num_logprobs = self._records[:, Field.NUM_LOGPROBS]
        self.num_computed = np.zeros(size, np.int32)
        """Counting the steps in flight, but not their drafts. The device has the exact number."""
        self.needs = np.zeros(size, np.int32)
        self.chunks: dict[int, Chunk] = {}
        """The latest chunk of each, which has its id and its parameters."""
        self.versions = np.zeros(size, np.int64)
        """Changes whenever a chunk sets the record."""
        self._num_pages = np.zeros(size, np.int32)
        self._next_version = count(1)
        self._changed: list[np.ndarray] = []

    def update(self, plan: StepPlan) -> None:
        if plan.new_pages:
            indices, tables, places, pages = np.array(plan.new_pages).T
            self._write(indices, NUM_FIELDS + tables * self.table_size + places, pages)
            self._num_pages[indices] = places + 1
        if plan.last_tokens:
            decodes = np.array(plan.decodes)
            self._write(decodes, Field.LAST_TOKEN, plan.last_tokens)
            self._write(decodes, Field.NUM_COMPUTED, self.num_computed[decodes])
        for chunk in plan.chunks:
            self._set(chunk)

    def room(self, index: int) -> int:
        """How many more tokens may be computed before the scheduler adds pages."""
        slots = int(self._num_pages[index]) * self.page_size
        return min(slots, self.chunks[index].max_computed_tokens) - int(self.num_computed[index])

    def forget(self, request_ids: list[int]) -> None:
        """So that no prompt or image stays in memory after its request."""
        self.chunks = {i: c for i, c in self.chunks.items() if c.request_id not in request_ids}

    def take_changes(self) -> np.ndarray | None:
        """What has changed since the last call: places in the table, and then their values."""
        if not self._changed:
            return None
        places, self._changed = np.concatenate(self._changed, dtype=np.int32), []
        return np.concatenate([places, self._records.reshape(-1)[places]])

    def upload(self, changes: np.ndarray) -> None:
        places, values = self._device.upload(changes).view(2, -1)
        self.table.view(-1)[places] = values

    def _set(self, chunk: Chunk) -> None:
        index, needs = chunk.request_index, sampling_needs(chunk)
        self._write(index, np.arange(NUM_FIELDS), self._fields(chunk, needs))
        self._set_pages(index, NUM_FIELDS, chunk.pages)
        for table, pages in enumerate(zip(*chunk.window_pages, strict=True), start=1):
            first = NUM_FIELDS + table * self.table_size + chunk.first_window_page
            self._set_pages(index, first, pages)
        self.needs[index] = needs
        self.chunks[index], self._num_pages[index] = chunk, len(chunk.pages)
        self.num_computed[index] = chunk.start + len(chunk.tokens)
        self.versions[index] = next(self._next_version)

    def _set_pages(self, index: int, first: int, pages: Sequence[int]) -> None:
        values = np.array(pages, np.int32)
        (places,) = (values != self._records[index, first : first + len(pages)]).nonzero()
        self._write(index, first + places, values[places])

    def _fields(self, chunk: Chunk, needs: Needs) -> np.ndarray:
        request, ints = chunk.core_request, np.zeros(NUM_FIELDS, np.int32)
        params, floats = request.logits_params or _NO_PARAMS, ints.view(np.float32)
        ints[Field.NUM_COMPUTED], ints[Field.NUM_CACHED] = chunk.start, chunk.num_cached_tokens
        # In a rope's table, the rows of longrope's short factors follow all the others.
        ints[Field.ROPE_OFFSET] = self._max_model_len if request.short_rope else 0
        ints[Field.SEED_LOW], ints[Field.SEED_HIGH] = seed_words(request.seed)
        ints[Field.PROCESSED if Needs.PROCESSING in needs else Field.PLAIN] = chunk.do_sample
        if Needs.LOGPROBS in needs:
            ints[Field.NUM_LOGPROBS] = 1 + (params.top_logprobs or 0)
        if params.min_tokens and not params.needs_mask:  # a mask also holds back end tokens
            more = params.min_tokens - chunk.num_output_tokens
            ints[Field.MIN_LENGTH] = min(len(chunk.history) + more, self._max_model_len)
        floats[Field.TEMPERATURE], floats[Field.TOP_P] = request.temperature, 1.0
        if not filters_in_torch(request):
            ints[Field.TOP_K] = request.top_k
            floats[Field.TOP_P], floats[Field.MIN_P] = request.top_p, params.min_p
        floats[Field.REPETITION_PENALTY] = params.repetition_penalty
        floats[Field.PRESENCE_PENALTY] = params.presence_penalty
        floats[Field.FREQUENCY_PENALTY] = params.frequency_penalty
        return ints

    def _write(self, indices: np.ndarray | int, columns: np.ndarray | int, values: Any) -> None:
        self._records[indices, columns] = values
        self._changed.append(np.asarray(indices * self.record_size + columns))


def seed_words(seed: int) -> np.ndarray:
    """The two keys of `random_bits`."""
    return np.frombuffer(xxhash.xxh3_64_digest(b"%d" % seed), "<i4")


def sampling_needs(chunk: Chunk) -> Needs:
    if not chunk.do_sample:
        return Needs.NOTHING
    request = chunk.core_request
    needs = Needs.ROUTED_EXPERTS if request.routed_experts else Needs.NOTHING
    if (params := request.logits_params) is None:
        return needs
    shifted = params.presence_penalty or params.frequency_penalty or params.logit_bias
    if shifted or params.repetition_penalty != 1 or params.min_tokens:
        needs |= Needs.PROCESSING
    if params.needs_mask:
        needs |= Needs.PROCESSING | Needs.MASK
    if filters_in_torch(request):
        needs |= Needs.PROCESSING | Needs.TORCH
    if params.top_logprobs is not None:
        needs |= Needs.LOGPROBS
        needs |= Needs.TORCH if params.logprobs_mode == "raw_logits" else Needs.NOTHING
    return needs
