"""Freeing a model's device memory, and taking it back. Run both on the compute stream."""

from torch import Tensor

from engine.worker.model_runner import ModelRunner


def release(runner: ModelRunner) -> None:
    """Drop the graphs and the KV pages, and move the weights to host memory."""
    runner.graphs.clear()
    for tensor in runner.loader.tensors:
        tensor.data = tensor.data.cpu()
    for memory in _cache_memory(runner):
        runner.device.release(memory)


def reclaim(runner: ModelRunner) -> None:
    """Undo `release`. The caller must then capture the graphs again."""
    for memory in _cache_memory(runner):
        runner.device.reclaim(memory)
    for weight in runner.loader.weights:
        for tensor in weight.tensors:
            tensor.data = tensor.data.to(weight.device)


def _cache_memory(runner: ModelRunner) -> list[Tensor]:
    return [runner.pages, runner.state_slots.table] if runner.state_slots else [runner.pages]
