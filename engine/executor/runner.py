"""Running steps on a device."""

from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from torch import Tensor

from engine.executor.device import Device, Graph, Stream
from engine.executor.edits import Edits
from engine.executor.inputs import Limits, Shape, Staged, StepBuffers
from engine.executor.step import Step
from engine.messages import Chunk, Recipe, Steering
from engine.models.decoder import Decoder


class Runner:
    """Owns the device's pages as memory. What is in them is the scheduler's business."""

    def __init__(
        self, model: Decoder, device: Device, compute: Stream, limits: Limits, page_count: int
    ) -> None:
        self._model = model
        self._device = device
        self.compute = compute
        self._limits = limits
        self._graphs: dict[int, Graph] = {}
        self._graph_sizes: list[int] = []
        compute(partial(self._allocate, page_count)).result()

    def stage(self, chunks: list[Chunk]) -> Step:
        shape, graph = self._choose(chunks)
        return Step(
            chunks, shape, graph, self._buffers.stage(chunks, shape.sequences - len(chunks))
        )

    def run(self, step: Step) -> Future[float]:
        """Queue a plain step, whole."""
        return self._queue("step", self._run, step)

    def forward(self, step: Step) -> Future[float]:
        """Queue any step up to its logits. `sample` must follow before another step does."""
        return self._queue("forward", self._run_to_logits, step)

    def sample(self, step: Step, edits: Edits) -> Future[float]:
        return self._queue("sample", self._run_from_logits, step, edits)

    def new_edits(self) -> Edits:
        return Edits(self._device, self._model.shape.vocab_size)

    def capture_graphs(self) -> None:
        self._graph_sizes = self._device.graph_sizes(self._limits.max_sequences)
        for size in reversed(self._graph_sizes):  # small graphs fit in the memory of large ones
            staged = self._buffers.stage([], padding=size)
            self.compute(partial(self._capture, staged, size)).result()

    def warm_up(self, tokens: int) -> None:
        """Run a mixed step of up to this size on page 0, so that every kernel is compiled."""
        pages = [0] * -(-self._limits.max_model_len // self._limits.page_size)
        sequences = max(1, min(self._limits.max_sequences, tokens - 1))
        counts = _split(tokens, sequences, self._limits.max_model_len)

        def stage(recipe: Recipe) -> Step:
            return self.stage([Chunk(0, 0, [0] * count, pages, recipe, True) for count in counts])

        self.run(stage(Recipe())).result()
        steered, edits = stage(Recipe(steering=Steering(top_logprobs=1))), self.new_edits()
        for row in range(sequences):
            edits.restrict(row, edits.mask_of([0]))
        for part in (self.forward(steered), self.sample(steered, edits)):
            part.result()

    def _queue(self, name: str, part: Callable[..., None], *arguments: object) -> Future[float]:
        def work() -> None:
            with self._device.span(f"kvtier.{name}"):
                part(*arguments)

        return self.compute(work)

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
        wanted = max(1, sum(chunk.samples + len(chunk.targets) for chunk in chunks))
        return Shape(sum(counts), len(counts), counts.count(1), max(counts), wanted), None

    def _capture(self, staged: Staged, size: int) -> None:
        shape = Shape.of_decodes(size)
        self._buffers.upload(staged, shape)
        self._graphs[size] = self._device.capture(partial(self._forward, shape))

    def _run(self, step: Step) -> None:
        self._buffers.upload(step.staged, step.shape)
        with self._device.ops.deferred():
            self._compute_logits(step)
            if step.logits is not None:
                self._device.ops.sample(step.logits, *self._buffers.for_sampling(len(step.logits)))
        step.logits = None
        self._buffers.download(step.staged)

    def _run_to_logits(self, step: Step) -> None:
        self._buffers.upload(step.staged, step.shape)
        with self._device.ops.deferred():
            states = self._compute_logits(step)
        step.score_targets(states[step.staged.samples :], self._model, self._device)

    def _run_from_logits(self, step: Step, edits: Edits) -> None:
        if step.logits is not None:
            step.sample(edits, self._device, *self._buffers.for_sampling(len(step.logits)))
        self._buffers.download(step.staged)

    def _compute_logits(self, step: Step) -> Tensor:
        """Returns the final state of the wanted rows."""
        states = step.graph() if step.graph else self._forward(step.shape)
        if step.staged.samples:
            step.logits = self._model.logits(states[: step.staged.samples])
        return states

    def _forward(self, shape: Shape) -> Tensor:
        return self._model.forward(*self._buffers.for_forward(shape), self._kv)


def _split(tokens: int, sequences: int, longest: int) -> list[int]:
    """As many one-token chunks as can be, with the rest of the tokens in as few as can be."""
    counts = [1] * sequences
    for index in reversed(range(sequences)):
        counts[index] += min(longest - 1, tokens - sum(counts))
    return counts
