"""The CUDA backend's launches can be captured in a graph and replayed on other contents."""

import pytest
import torch

triton = pytest.importorskip("triton")

from engine_kernels.cuda import CudaOps  # noqa: E402
from tests.kernels.builds import MODELS, step  # noqa: E402


def test_launches_depend_on_neither_contents_nor_context_length(monkeypatch):
    # Meta tensors have no contents, so any attempt to read one back raises.
    ops = CudaOps(torch.device("meta"), torch.bfloat16)

    def launches(spans):
        seen = []

        def recorder(kernel, grid):
            def record(*args, **options):
                seen.append((kernel, grid, [x for x in args if not torch.is_tensor(x)], options))

            return record

        monkeypatch.setattr(triton.KernelInterface, "__getitem__", recorder)
        step(ops, MODELS["llama-8b"], spans, skew=0)
        return seen

    short = launches([(0, 1), (3, 4)])
    assert short
    assert short == launches([(30000, 30001), (500, 501)])
