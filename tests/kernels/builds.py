"""Compile what CudaOps launches for a chip that is not here, and read the builds.

Triton's JIT runs as it would in service, against a driver that only names a target, and stops
short of the launch. This must be a process of its own, without TRITON_INTERPRET:

    python -m tests.kernels.builds llama-8b bfloat16 90
"""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from tempfile import NamedTemporaryFile

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_kernels.cuda import CudaOps
from engine_kernels.cuda.tiling import Chip
from tests.kernels.operands import PADDING, Heads, make_batch, make_sampling, shuffled_tables

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Model:
    heads: Heads
    hidden: int
    mlp: int
    vocabulary: int
    window: int = 0
    softcap: float = 0.0


MODELS = {
    "llama-8b": Model(Heads(32, 8, 128), 4096, 14336, 128256),
    "llama-405b": Model(Heads(128, 8, 128, page_size=256), 16384, 53248, 128256),
    "qwen-7b": Model(Heads(28, 4, 128, page_size=32), 3584, 18944, 152064),
    "smollm-135m": Model(Heads(9, 3, 64), 576, 1536, 49152),
    "danube-1.8b": Model(Heads(32, 8, 80), 2560, 6912, 32001, window=4096),
    "phi-mini": Model(Heads(32, 32, 96), 3072, 8192, 32064, window=2047),
    "gemma-9b": Model(Heads(16, 8, 256), 3584, 14336, 256000, window=4096, softcap=50.0),
    "tiny": Model(Heads(2, 1, 16), 32, 48, 101),
}

WARM_UP = [(0, 1), (0, 2)]
TRAFFIC = [
    *([(40, 41)] * count for count in (1, 2, 15, 16, 17, 256)),
    [(5000, 5001), PADDING],
    [(0, 16)],
    [(4096, 4099)],
    [(0, 2048)],
    [(7, 8)] * 16 + [(0, 17)] * 16,
    [(7, 8)] * 3 + [(100, 1000), (0, 1)],
]


class AbsentDriver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    """Returns the kernels asked for, a dictionary that grows as the JIT meets new variants."""
    variants = {}
    run = triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        name = function.__name__.strip("_")
        if "DECODING" in options:
            name = "decode" if options["DECODING"] else "prefill"
        variants[kernel.hash] = name, kernel

    triton.runtime.driver.set_active(AbsentDriver(capability))
    triton.JITFunction.run = compile_only
    return variants


def step(ops, model, spans, skew):
    """The calls of one step. `skew` shifts every staged tensor and picks the layer."""
    heads = model.heads
    tables = shuffled_tables([end for _, end in spans], heads.page_size)
    batch = make_batch(spans, tables, heads.page_size, ops.device, skew)

    def empty(*shape, dtype=ops.activation_dtype):
        return torch.empty(shape, dtype=dtype, device=ops.device)

    tokens, rows = len(batch.positions), len(spans)
    x, gains = empty(tokens, model.hidden), empty(model.hidden, dtype=torch.float32)
    kv = empty(2, 2, heads.kv, 2, heads.page_size, heads.size)[:, skew % 2]
    ops.rms_norm(x, gains, 1e-5)
    ops.rms_norm(x, gains, 1e-5, empty(tokens, model.hidden))
    ops.silu_mul(empty(tokens, 2 * model.mlp))
    qkv = empty(tokens, heads.qkv_width)
    queries = ops.rope_and_store(qkv, empty(8, heads.size, dtype=torch.float32), kv, batch)
    ops.attention(queries, kv, batch, heads.size**-0.5, model.window * (skew % 2), model.softcap)
    how = make_sampling([(1.0, 0, 1.0, 0.5)] * rows, ops.device, skew)
    logits = empty(skew + rows, model.vocabulary)[skew:]
    ops.sample(logits, how, empty(skew + rows, dtype=torch.int32)[skew:], how.uniform)


def dump(kernel, what):
    with NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, f"--dump-{what}", cubin.name]
        return subprocess.check_output(command, text=True)


def looped_instructions(sass):
    """The machine instructions that lie between a backward branch and its target."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([\w.]+)([^;]*);", sass)
    code = [(int(address, 16), name, operands) for address, name, operands in lines]
    loops = [
        range(int(operands.split()[-1], 16), address)
        for address, name, operands in code
        if name == "BRA"
    ]
    return sorted({name for address, name, _ in code if any(address in loop for loop in loops)})


def describe(name, kernel):
    usage = dict(re.findall(r"(\w+):(\d+)", dump(kernel, "resource-usage")))
    ptx = kernel.asm["ptx"]
    return {
        "name": name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "memory_accesses": sorted(set(re.findall(r"\b(?:ld|st)\.global[\w.]+", ptx))),
        "copies_left_in_flight": max(
            map(int, re.findall(r"async\.wait_group\s+(\d+)", ptx) or [0])
        ),
        "looped": looped_instructions(dump(kernel, "sass")),
    }


def build(model, dtype, capability):
    variants = compile_instead_of_launching(capability)
    ops = CudaOps(CPU, dtype)
    ops.chip = Chip(capability, processors=132)
    step(ops, model, WARM_UP, skew=0)
    warmed = set(variants)
    for skew, spans in enumerate(TRAFFIC):
        step(ops, model, spans, skew)
    return [describe(*variant) | {"late": key not in warmed} for key, variant in variants.items()]


if __name__ == "__main__":
    model, dtype, capability = sys.argv[1:]
    print(json.dumps(build(MODELS[model], getattr(torch, dtype), int(capability)), indent=1))
