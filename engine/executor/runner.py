"""Running steps on a device."""

from bisect import bisect_left
from concurrent.futures import Future
from functools import partial

from torch import Tensor

from engine.executor.device import Device, Graph, Stream
from engine.executor.inputs import Limits, Shape, Staged, StepBuffers
from engine.messages import Chunk
from engine.models.decoder import Decoder
from engine.params import SamplingParams


class Runner:
    """Owns the device's pages as memory. What is in them is the scheduler's business."""

    def __init__(
        self, model: Decoder, device: Device, compute: Stream, limits: Limits, page_count: int
    ) -> None:
        self._model = model
        self._device = device
        self._compute = compute
        self._limits = limits
        self._graphs: dict[int, Graph] = {}
        self._graph_sizes: list[int] = []
        compute(partial(self._allocate, page_count)).result()

    def launch(self, chunks: list[Chunk]) -> tuple[Future[float], Staged]:
        """Queue a step. Its results are in the `Staged` once the future ends."""
        shape, graph = self._choose(chunks)
        staged = self._buffers.stage(chunks, padding=shape.sequences - len(chunks))
        return self._compute(partial(self._step, staged, shape, graph)), staged

    def capture_graphs(self) -> None:
        self._graph_sizes = self._device.graph_sizes(self._limits.max_sequences)
        for size in reversed(self._graph_sizes):  # small graphs fit in the memory of large ones
            staged = self._buffers.stage([], padding=size)
            self._compute(partial(self._capture, staged, size)).result()

    def warm_up(self, tokens: int) -> None:
        """Run a mixed step of up to this size on page 0, so that every kernel is compiled."""
        pages = [0] * -(-self._limits.max_model_len // self._limits.page_size)
        sequences = max(1, min(self._limits.max_sequences, tokens - 1))
        for counts in ([1], _split(tokens, sequences, self._limits.max_model_len)):
            chunks = [Chunk(0, 0, [0] * count, pages, SamplingParams()) for count in counts]
            self.launch(chunks)[0].result()

    def _allocate(self, page_count: int) -> None:
        layout = self._model.layout(self._limits.page_size)
        self.pages = self._device.allocate_pages(page_count, layout.page_bytes)
        self._kv = layout.views(self.pages)
        self._buffers = StepBuffers(self._device, self._limits)

    def _choose(self, chunks: list[Chunk]) -> tuple[Shape, Graph | None]:
        counts = [len(chunk.tokens) for chunk in chunks]
        bucket = bisect_left(self._graph_sizes, len(chunks))
        if max(counts) == 1 and bucket < len(self._graph_sizes):
            size = self._graph_sizes[bucket]
            return Shape.of_decodes(size), self._graphs[size]
        wanted = max(1, sum(chunk.params is not None for chunk in chunks))
        return Shape(sum(counts), len(counts), counts.count(1), max(counts), wanted), None

    def _capture(self, staged: Staged, size: int) -> None:
        shape = Shape.of_decodes(size)
        self._buffers.upload(staged, shape)
        self._graphs[size] = self._device.capture(partial(self._forward, shape))

    def _step(self, staged: Staged, shape: Shape, graph: Graph | None) -> None:
        self._buffers.upload(staged, shape)
        with self._device.ops.deferred():
            states = graph() if graph else self._forward(shape)
            if staged.samples:
                self._sample(states[: staged.samples])
        self._buffers.download(staged)

    def _forward(self, shape: Shape) -> Tensor:
        return self._model.forward(*self._buffers.for_forward(shape), self._kv)

    def _sample(self, states: Tensor) -> None:
        self._device.ops.sample(
            self._model.logits(states), *self._buffers.for_sampling(len(states))
        )


def _split(tokens: int, sequences: int, longest: int) -> list[int]:
    """As many one-token chunks as can be, with the rest of the tokens in as few as can be."""
    counts = [1] * sequences
    for index in reversed(range(sequences)):
        counts[index] += min(longest - 1, tokens - sum(counts))
    return counts
