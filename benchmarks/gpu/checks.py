"""The tests that run before anything is timed, cut into pieces that can compile side by side."""

import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]
_TEST_SECONDS = 300

Checks = dict[str, tuple[str, str]]
"""By name: a path, and what pytest's -k selects there."""

_KERNELS: Checks = {
    f"{name} in {dtype}": (f"tests/kernels/test_{file}.py", f"cuda-{dtype} and {selection}")
    for dtype in ("bfloat16", "float16")
    for name, file, selection in (
        ("mixed batches", "attention", "mixed_batch"),
        ("attention", "attention", "not mixed_batch"),
        ("sampling", "sampling", "test"),
        ("request state", "step", "test"),
        ("recurrent layers", "recurrent", "test"),
        ("rows", "rows", "test"),
        ("routing", "moe", "test"),
        ("products", "matmul", "not linear_on"),
        ("quantized products", "matmul", "test_linear_on"),
        ("quantized experts", "matmul", "grouped_linear_on"),
        ("GGUF formats", "gguf_cuda", "test"),
        ("encoders", "encoder", "test"),
        ("latent attention", "latent", "test"),
        ("sparse attention", "sparse", "test"),
        ("quantized KV", "quantized_kv", "test"),
        ("shared prefixes", "cascade_attention", "test"),
        ("merged attention", "log_sum_exp", "test"),
        ("attention's bits", "invariant_attention", "arrangement and not latent"),
        ("latent attention's bits", "invariant_attention", "arrangement and latent"),
        ("other splits of attention", "invariant_attention", "not arrangement"),
    )
}
_FEATURES: Checks = {
    f"{name} under graphs": ("tests/gpu", f"each_feature and {name}")
    for name in ("experts", "latents", "int4", "fp8")
}

ON_A_GPU: Checks = {
    **_KERNELS,
    "unpacking and splitting": ("tests/kernels/test_cuda.py", "test"),
    **{
        f"bits of products, {name}": ("tests/kernels/test_product_bits.py", selection)
        for name, selection in (
            ("by batch", "every_batch"),
            ("by tile", "every_tile and bfloat16 and not a8"),
            ("by tile, 8-bit activations", "every_tile and bfloat16 and a8"),
            ("of experts", "experts_row"),
            ("the rest", "not (every_batch or every_tile or experts_row)"),
        )
    },
    **_FEATURES,
    **{
        f"the same bits however served: {name}": ("tests/gpu", f"however and {name}")
        for name in ("dense", "int8_pages", "windows", "latents", "state")
    },
    "samples of one prompt": ("tests/gpu", "samples"),
    "fused and 8-bit products in a model": ("tests/gpu", "test_products"),
    "a random model against transformers": ("tests/gpu", "transformers"),
    "graphs against eager steps": ("tests/gpu", "graphs_match"),
    "tier round trips under load": ("tests/gpu", "tiers"),
}
IN_A_REHEARSAL = {
    name: ON_A_GPU[name] for name in ("rows in float16", "graphs against eager steps")
}


def run_tests(path: str, selection: str) -> float:
    """The number of tests that passed. Raises if any failed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", path, "-k", selection]
    result = subprocess.run(
        command, cwd=PROJECT, capture_output=True, text=True, timeout=_TEST_SECONDS
    )
    if result.returncode:
        print(result.stdout[-6000:], result.stderr[-2000:], file=sys.stderr)
        raise RuntimeError(result.stdout.strip().rpartition("\n")[2])
    return float(result.stdout.rpartition(" passed")[0].split()[-1])
