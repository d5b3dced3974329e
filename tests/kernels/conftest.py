"""The CUDA backend runs on the GPU where there is one, and otherwise in Triton's interpreter,
which miscomputes bfloat16."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from tests.kernels.operands import CPU, GPU

full = pytest.mark.full


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """It spends a third of its time on checks for overflow, and then drops their results."""
    if not GPU and find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture(
    params=[
        "cpu-float32",
        "cpu-bfloat16",
        pytest.param("cpu-float16", marks=full),
        "cuda-float16",
        pytest.param("cuda-float32", marks=full),
        *(["cuda-bfloat16"] if GPU else []),
    ]
)
def ops(request):
    torch.manual_seed(0)
    backend, dtype = request.param.split("-")
    if backend == "cpu":
        from engine_kernels.cpu import CpuOps

        return CpuOps(CPU, getattr(torch, dtype))
    pytest.importorskip("triton")
    from engine_kernels.cuda import CudaOps

    return CudaOps(torch.device("cuda") if GPU else CPU, getattr(torch, dtype))
