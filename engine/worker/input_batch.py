"""A step's inputs and outputs, in device buffers that never move, so that graphs can read them."""

from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.models.model import ModelInputs
from engine.protocol.messages import STEPS_IN_FLIGHT
from engine.worker.batch_layout import BatchLayout, BatchShape
from engine.worker.cache_layout import CacheLayout
from engine.worker.cascade import CommonPrefixes
from engine.worker.devices.device import Device
from engine.worker.mrope_positions import mrope_offsets
from engine.worker.request_states import Needs, RequestStates
from engine_kernels.metadata import Batch
from engine_kernels.requests import MAX_LOGPROBS, NUM_FIELDS, StepRows

MIXED_GRAPH_PREFILLS = 8
"""The sequences that follow the decodes in a graph of a mixed step. The last is always padding."""


@dataclass(frozen=True)
class BatchLimits:
    page_size: int
    max_model_len: int
    max_sequences: int
    max_tokens: int
    share_prefixes: bool = True
    steps_in_flight: int = STEPS_IN_FLIGHT

    @property
    def max_rows(self) -> int:
        return self.max_sequences + MIXED_GRAPH_PREFILLS


class SamplerOutputs(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    top_ids: Tensor
    top_scores: Tensor

    @classmethod
    def in_buffer(cls, buffer: Tensor, max_rows: int) -> "SamplerOutputs":
        tokens, logprobs, ids, scores = buffer.split([max_rows] * 2 + [max_rows * MAX_LOGPROBS] * 2)
        ids, scores = ids.view(max_rows, -1), scores.view(torch.float32).view(max_rows, -1)
        return cls(tokens, logprobs.view(torch.float32), ids, scores)

    def first(self, rows: int) -> "SamplerOutputs":
        return SamplerOutputs(*(part[:rows] for part in self))


class Staging:
    """One step's buffers in host memory."""

    def __init__(self, device: Device, sizes: dict[str, int], max_rows: int) -> None:
        self.inputs = device.staging(sum(sizes.values()))
        self.fields = {name: part.numpy() for name, part in _split(self.inputs, sizes).items()}
        self.outputs = device.staging(2 * max_rows * (1 + MAX_LOGPROBS))
        self.sampled = self.outputs[: 2 * max_rows]
        """The part of `outputs` without the top logprobs."""
        results = SamplerOutputs.in_buffer(self.outputs, max_rows)
        self.tokens, self.logprobs, self.top_ids, self.top_scores = (x.numpy() for x in results)
        self.changes: np.ndarray | None = None


class InputBatch:
    """The host says which requests are in a step. The device works out their tokens and slots."""

    def __init__(
        self, device: Device, limits: BatchLimits, cache: CacheLayout, uses_mrope: bool
    ) -> None:
        self._device = device
        self._tables, self._has_state = cache.tables, cache.snapshot_pages > 0
        self.requests = RequestStates(
            device, limits.max_sequences, limits.page_size, limits.max_model_len, len(cache.tables)
        )
        rows, tokens = limits.max_rows, limits.max_tokens
        inputs = dict.fromkeys(
            ["request_indices", "draft_depths", "mask_indices", "state_slots"], rows
        )
        inputs |= {"page_starts": rows, "common_pages": rows, "query_starts": rows + 1}
        inputs |= {"tokens": tokens, "lora_slots": tokens, "logits_indices": rows + tokens}
        inputs |= {"mrope_positions": 3 * tokens * uses_mrope}
        prepared = {
            "positions": tokens,
            "slots": len(cache.tables) * tokens,
            "lengths": rows,
            "uniform": rows,
        }
        prepared |= {"fields": NUM_FIELDS * rows}
        self._inputs = self.requests.table.new_zeros(sum(inputs.values()))
        self._fields = _split(self._inputs, inputs)
        self._fields |= _split(self._inputs.new_zeros(sum(prepared.values())), prepared)
        self._staging = cycle(
            [Staging(device, inputs, rows) for _ in range(limits.steps_in_flight)]
        )
        self._outputs = self._inputs.new_zeros(len(next(self._staging).outputs))
        self._sampled = self._outputs[: 2 * rows]
        self.outputs = SamplerOutputs.in_buffer(self._outputs, rows)
        self._prefixes = CommonPrefixes(self.requests) if limits.share_prefixes else None
        self._uses_mrope = uses_mrope
        self._mrope_lags = np.zeros(limits.max_sequences, np.int32)

    def stage(
        self,
        layout: BatchLayout,
        needs: np.ndarray,
        lora_slots: np.ndarray,
        state_slots: np.ndarray | int,
    ) -> Staging:
        """Write a step's inputs to host buffers that no step in flight is using.

        The arrays have a value for each row.
        """
        staging, rows = next(self._staging), layout.shape.rows
        host, indices = staging.fields, layout.request_indices
        host["request_indices"][:rows], host["draft_depths"][:rows] = indices, layout.draft_depths
        masked = needs & Needs.MASK.value > 0
        host["mask_indices"][:rows] = masked.cumsum() * masked - 1
        host["page_starts"][:rows] = np.maximum(indices, 0) * self.requests.record_size + NUM_FIELDS
        host["query_starts"][: rows + 1] = layout.query_starts
        host["state_slots"][:rows] = state_slots
        self._stage_tokens(layout, host["tokens"], host["logits_indices"])
        if self._prefixes:
            common = self._prefixes.common_pages(indices[: layout.num_decode_rows])
            host["common_pages"][: len(common)], host["common_pages"][len(common) : rows] = (
                common,
                0,
            )
        if layout.shape.has_lora:
            host["lora_slots"][: layout.shape.tokens] = layout.for_tokens(lora_slots)
        if self._uses_mrope:
            self._stage_mrope(layout, host["mrope_positions"].reshape(-1, 3))
        self.requests.num_computed[layout.decodes] += 1
        staging.changes = self.requests.take_changes()
        return staging

    def upload(self, staging: Staging) -> None:
        self._device.copy(self._inputs, staging.inputs)
        if staging.changes is not None:
            self.requests.upload(staging.changes)

    def download(self, staging: Staging, with_top_logprobs: bool) -> None:
        if with_top_logprobs:
            self._device.copy(staging.outputs, self._outputs)
        else:
            self._device.copy(staging.sampled, self._sampled)

    def rows(self, count: int) -> StepRows:
        field = self._fields
        return StepRows(
            request_indices=field["request_indices"][:count],
            draft_depths=field["draft_depths"][:count],
            mask_indices=field["mask_indices"][:count],
            query_starts=field["query_starts"][: count + 1],
            tokens=field["tokens"],
            mrope_positions=field["mrope_positions"].view(-1, 3) if self._uses_mrope else None,
            positions=field["positions"],
            slots=field["slots"].view(len(self._tables), -1),
            lengths=field["lengths"][:count],
            fields=field["fields"].view(NUM_FIELDS, -1)[:, :count],
            uniform=field["uniform"][:count].view(torch.float32),
        )

    def model_inputs(
        self,
        shape: BatchShape,
        num_scored: int = 0,
        embeds: tuple[Tensor, Tensor] | None = None,
        lookahead: Tensor | None = None,
    ) -> ModelInputs:
        """`logits_indices` has each row's last token, then those that have `target_ids`."""
        field, tokens = self._fields, shape.tokens
        batch = Batch(
            positions=field["positions"][:tokens],
            slots=field["slots"][:tokens],
            query_starts=field["query_starts"][: shape.sequences + 1],
            lengths=field["lengths"][: shape.sequences],
            page_starts=field["page_starts"][: shape.sequences],
            pages=self.requests.table.view(-1),
            decodes=shape.decodes,
            longest_query=shape.longest_query,
            common_pages=field["common_pages"][: shape.decodes] if self._prefixes else None,
            state_slots=field["state_slots"][: shape.sequences] if self._has_state else None,
            draft_depths=field["draft_depths"][: shape.sequences],
            lookahead=lookahead,
        )
        indices = field["logits_indices"][: shape.rows + num_scored]
        mrope = field["mrope_positions"][: 3 * tokens].view(-1, 3) if self._uses_mrope else None
        loras = field["lora_slots"][:tokens, None] if shape.has_lora else None
        windows = self._window_batches(batch)
        return ModelInputs(field["tokens"][:tokens], batch, indices, mrope, loras, embeds, windows)

    def _window_batches(self, batch: Batch) -> dict[str, Batch]:
        """They share no prefix, since one decode may have freed the pages that another needs."""
        batches, slots = dict[str, Batch](), self._fields["slots"].view(len(self._tables), -1)
        for table in range(1, len(self._tables)):
            pages = batch.pages[table * self.requests.table_size :]
            own = replace(
                batch, slots=slots[table, : len(batch.slots)], pages=pages, common_pages=None
            )
            batches |= {region.name: own for region in self._tables[table].regions}
        return batches

    def _stage_tokens(
        self, layout: BatchLayout, tokens: np.ndarray, logits_indices: np.ndarray
    ) -> None:
        tokens[: layout.shape.tokens] = -1
        for index, row in layout.draft_rows.items():
            tokens[row + 1 : row + 1 + len(layout.drafts[index])] = layout.drafts[index]
        end = layout.shape.rows
        logits_indices[:end] = np.maximum(layout.query_starts[1:] - 1, 0)
        for row, chunk in layout.chunk_rows:
            first, scored = layout.first_token(row), len(chunk.target_ids)
            tokens[first : first + len(chunk.tokens)] = chunk.tokens
            logits_indices[end : end + scored] = range(first, first + scored)
            end += scored

    def _stage_mrope(self, layout: BatchLayout, offsets: np.ndarray) -> None:
        decodes = layout.request_indices[: layout.num_decode_rows]
        offsets[: len(decodes)] = -self._mrope_lags[decodes, None]
        offsets[len(decodes) : layout.shape.tokens] = 0
        for row, chunk in layout.chunk_rows:
            first = layout.first_token(row)
            own, self._mrope_lags[chunk.request_index] = mrope_offsets(chunk)
            offsets[first : first + len(own)] = own


def _split(buffer: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    return dict(zip(sizes, buffer.split(list(sizes.values())), strict=True))
