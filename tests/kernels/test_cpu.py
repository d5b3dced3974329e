"""What only the CPU backend promises: the same bits in any batch, on any number of threads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from engine_kernels.cpu import CpuOps

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_rows_product_has_the_same_bits_in_any_batch_on_any_threads(dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(700, 160), torch.randn(130, 160)
    one, many = CpuOps(CPU, dtype, threads=1), CpuOps(CPU, dtype, threads=5)
    packed = one.pack(weight)
    whole = many.linear(x, packed)
    for rows in range(1, 15):
        assert torch.equal(one.linear(x[rows : 2 * rows], packed), whole[rows : 2 * rows])


def test_deferred_launches_run_in_order_and_reuse_buffers():
    ops = CpuOps(CPU, torch.float32, threads=4)
    x, twice = torch.ones(40, 64), ops.pack(2 * torch.eye(64))
    with ops.deferred():
        y, addresses = x, set()
        for _ in range(30):
            y = ops.linear(y, twice)
            addresses.add(y.data_ptr())
    assert torch.equal(y, x * 2**30)
    assert len(addresses) == 2


BUILD = """
import torch
from engine_kernels.cpu import linear
from engine_kernels.cpu.compiler import compile_kernel
operands = (torch.float32, int, torch.bfloat16, torch.float32, int, int, int, int, int)
library = compile_kernel(linear.linear, operands)._library
print(library.get_asm_str())
"""


@pytest.mark.full
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="builds for another x86 processor")
def test_the_product_uses_whole_avx512_registers_where_there_are_some(tmp_path):
    env = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512f,+avx2,+fma,+f16c"}
    env |= {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[2] / "kernels"),
    }
    assembly = subprocess.check_output(
        [sys.executable, "-c", BUILD], env=os.environ | env, text=True
    )
    products = [line for line in assembly.splitlines() if "vfmadd" in line]
    assert len(products) >= 24
    assert all("zmm" in line for line in products)
