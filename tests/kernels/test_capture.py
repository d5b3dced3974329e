"""The CUDA backend's launches can be captured in a graph and replayed on other contents."""

import pytest
import torch

triton = pytest.importorskip("triton")

from tests.kernels.builds import MODELS, open_ops, step  # noqa: E402


@pytest.mark.parametrize("name", ["llama-lora", "llama-int4", "gemma-int8", "deepseek"])
def test_launches_depend_on_neither_contents_nor_context_length(monkeypatch, name):
    # Its tensors have no contents, so any attempt to read one back raises.
    ops = open_ops(MODELS[name], torch.bfloat16, 90)

    def launches(spans):
        seen = []

        def recorder(kernel, grid):
            def record(*args, **options):
                seen.append((kernel, grid, [x for x in args if not torch.is_tensor(x)], options))

            return record

        monkeypatch.setattr(triton.KernelInterface, "__getitem__", recorder)
        step(ops, MODELS[name], spans, skew=2)
        return seen

    launches([(0, 1), (0, 1)])  # The first step has more, which only compile.
    short = launches([(0, 1), (3, 4)])
    assert short
    assert short == launches([(30000, 30001), (500, 501)])
