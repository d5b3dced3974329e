"""Running an encoder's steps: inputs packed end to end, a forward pass, and pooling."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.models.encoders.encoder import EncoderInputs
from engine.protocol.core_output import NOT_FINITE, CacheHit, ExtraOutput, Output
from engine.protocol.core_request import CoreRequest
from engine.protocol.messages import Submit
from engine.worker.devices.device import Device
from engine.worker.encoder.loading import EncoderBundle
from engine_kernels.metadata import Batch
from tiers.pages import TIERS

_NO_HIT = CacheHit(dict.fromkeys(TIERS, 0), None)


class EncoderRunner:
    def __init__(self, bundle: EncoderBundle, device: Device) -> None:
        self._model, self._pooler, self._device = bundle.model, bundle.pooler, device
        self._length = bundle.length
        self.compute = device.stream("compute")

    def warm_up(self, tokens: int) -> None:
        """Compile the kernels. On a GPU this also takes the memory of a step of that size."""
        for total in (1, tokens):
            lengths = [min(self._length, total - at) for at in range(0, total, self._length)]
            self.launch([Submit(0, [0] * n, CoreRequest()) for n in lengths])[0].result()

    def launch(self, requests: Sequence[Submit]) -> tuple[Future[float], list[Tensor]]:
        """Queue a step. Once the future is done, the list holds what `outputs` needs."""
        pooled: list[Tensor] = []
        return self.compute(partial(self._run, requests, pooled)), pooled

    def outputs(self, requests: Sequence[Submit], pooled: list[Tensor]) -> list[Output]:
        """Dense layers take one row at a time, since torch's products depend on their batch."""
        outputs = []
        for request, row, finite in zip(requests, *pooled, strict=True):
            output = Output(request.request_id, [], "length", _NO_HIT)
            if finite:
                output.extra = ExtraOutput(self._pooler.project(row).tolist())
            else:
                output.error = NOT_FINITE
            outputs.append(output)
        return outputs

    def _run(self, requests: Sequence[Submit], results: list[Tensor]) -> None:
        device = self._device
        with device.span("kvtier.step"):
            inputs = self._pack(requests)
            with device.ops.deferred():
                states = self._model.forward(inputs)
            skipped = np.array([r.core_request.unpooled_tokens for r in requests], np.int32)
            starts = inputs.batch.query_starts
            pooled = self._pooler.pool_packed(states, starts, device.upload(skipped))
            results += [x.to("cpu", non_blocking=True) for x in (pooled, pooled.isfinite().all(1))]

    def _pack(self, requests: Sequence[Submit]) -> EncoderInputs:
        lengths = np.array([len(request.prompt) for request in requests], np.int32)
        starts = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        tokens, types, positions = np.zeros((3, starts[-1]), np.int32)
        for request, start, end in zip(requests, starts, starts[1:], strict=False):
            tokens[start:end] = request.prompt
            positions[start:end] = self._model.positions(tokens[start:end])
            if second := request.core_request.second_segment:
                types[start + second : end] = 1
        upload = self._device.upload
        no_slots = torch.full((len(tokens),), -1, dtype=torch.int32, device=self._device.ops.device)
        batch = Batch(
            positions=upload(positions),
            slots=no_slots,
            query_starts=upload(starts),
            lengths=upload(lengths),
            page_starts=no_slots[:0],
            pages=no_slots[:0],
            decodes=0,
            longest_query=int(lengths.max()),
        )
        rows = np.arange(len(tokens), dtype=np.int32)
        return EncoderInputs(upload(tokens), upload(types), batch, upload(rows))
