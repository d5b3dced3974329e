"""Compile what CudaOps launches for a GPU that is not here, and read the builds.

Triton's JIT runs as it would in service, against a driver that only names a target, and stops
short of the launch. This must be a process of its own, without TRITON_INTERPRET. It answers each
line of its input with a line of JSON:

    echo llama-8b bfloat16 90 | python -m tests.kernels.builds
"""

import json
import sys
import traceback
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache
from typing import get_args
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_kernels.cuda import CudaOps, tiling
from engine_kernels.cuda.tiling import Gpu
from engine_kernels.encoder_ops import BidirectionalHeads, PlainActivation
from engine_kernels.metadata import Routing
from engine_kernels.requests import LogitsState
from engine_kernels.weights import GGUF_BLOCKS, GGUFWeight, LoRASlice, LoRAStacks, Quantized
from tests.kernels.disassembly import describe
from tests.kernels.operands import (
    PADDING,
    Heads,
    make_batch,
    make_rows,
    make_sampling,
    shuffled_tables,
)

META = torch.device("meta")
"""Its tensors have addresses, which count from 0, and no contents to be read back."""


@dataclass(frozen=True)
class Model:
    heads: Heads
    hidden: int
    mlp: int
    vocabulary: int
    window: int = 0
    softcap: float = 0.0
    turned: float = 1.0
    """The share of each head that the rope turns."""
    latent: int = 0
    indexer: tuple[int, int, int] | None = None
    """Its heads, their size, and how many tokens it selects."""
    experts: int = 0
    routing: Routing | None = None
    rank: int = 0
    """Of adapters."""
    weights: str | None = None
    group: int = 0
    """0 is a whole row."""
    ordered: bool = False
    kv: str | None = None
    state: tuple[int, int, int] | None = None
    """Of recurrent layers: heads, a value's size and a key's."""
    sinks: bool = False
    """With them come gpt-oss's biases and activation."""
    narrow: bool = False
    """Activations are quantized."""
    encoder: bool = False

    @property
    def plain(self):
        """The others leave out what would only repeat these."""
        return not (self.weights or self.experts or self.rank or self.state or self.encoder)


LLAMA = Model(Heads(32, 8, 128), 4096, 14336, 128256)
SMOLLM = Model(Heads(9, 3, 64), 576, 1536, 49152)
GEMMA = Model(Heads(16, 8, 256), 3584, 14336, 256000, window=4096, softcap=50.0)
DEEPSEEK = Model(
    *(Heads(128, 1, 64), 7168, 2048, 129280),
    latent=512,
    indexer=(64, 128, 2048),
    experts=256,
    routing=Routing(8, sigmoid=True, factor=2.5, n_group=8, topk_group=4),
)
MIXTRAL = replace(LLAMA, experts=8, routing=Routing(2))
MODELS = {
    "llama-8b": LLAMA,
    "llama-405b": Model(Heads(128, 8, 128, page_size=256), 16384, 53248, 128256),
    "qwen-7b": Model(Heads(28, 4, 128, page_size=32), 3584, 18944, 152064),
    "smollm-135m": SMOLLM,
    "danube-1.8b": Model(Heads(32, 8, 80), 2560, 6912, 32001, window=4096),
    "phi-mini": Model(Heads(32, 32, 96), 3072, 8192, 32064, window=2047, turned=0.75),
    "gemma-9b": GEMMA,
    "gemma4-31b": Model(Heads(32, 4, 512), 5376, 21504, 262144, turned=0.25, window=1024),
    "tiny": Model(Heads(2, 1, 16), 32, 48, 101),
    "deepseek": DEEPSEEK,
    "deepseek-shard-fp8": replace(DEEPSEEK, heads=Heads(16, 1, 64), weights="fp8", group=128),
    "mixtral-int4": replace(MIXTRAL, weights="int4", group=128, ordered=True),
    "gpt-oss": Model(
        *(Heads(64, 8, 64), 2880, 2880, 201088),
        window=128,
        experts=32,
        routing=Routing(4),
        weights="mxfp4",
        group=32,
        sinks=True,
    ),
    "qwen3.5": replace(LLAMA, state=(32, 128, 128)),
    "nemotron": replace(LLAMA, state=(128, 80, 256), turned=0.0),
    "llama-lora": replace(LLAMA, rank=16),
    "llama-int4": replace(LLAMA, weights="int4", group=128, ordered=True, kv="int4"),
    "llama-int8": replace(LLAMA, weights="int8", kv="int8"),
    "llama-fp8": replace(LLAMA, weights="fp8", group=128, kv="fp8"),
    "llama-w8a8-int8": replace(LLAMA, weights="int8", narrow=True),
    "llama-w8a8-fp8": replace(LLAMA, weights="fp8", narrow=True),
    "llama-w8a8-blocks": replace(LLAMA, weights="fp8", group=128, narrow=True),
    "smollm-int4": replace(SMOLLM, weights="int4", group=32, kv="int4"),
    "gemma-int8": replace(GEMMA, weights="int8", group=64, kv="int8"),
    **{f"llama-{name}": replace(LLAMA, weights=name) for name in ("q8_0", "q4_0", "q5_k", "q6_k")},
    "smollm-q5_0": replace(SMOLLM, weights="q5_0"),
    "mixtral-q4_k": replace(MIXTRAL, weights="q4_k"),
}
ENCODERS = {
    "minilm": Model(Heads(12, 12, 32), 384, 1536, 30522, encoder=True),
    "embeddinggemma": Model(Heads(3, 1, 256), 768, 1152, 262144, encoder=True),
}

WARM_UP = [(0, 1), (0, 2)]
TRAFFIC = [
    *([(40, 41)] * count for count in (1, 2, 15, 16, 17, 256)),
    [(5000, 5001), PADDING],
    [(0, 16)],
    [(4096, 4099)],
    [(0, 100)],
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
        return self.target.arch  # The JIT keeps each device's kernels apart.

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_instead_of_launching(capability):
    """Gives the kernels asked for, a dictionary that grows as the JIT meets new variants."""
    variants = {}
    run = triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        name = function.__name__.strip("_")
        if "DECODING" in options:
            name = "decode" if options["DECODING"] else "prefill"
        elif name == "multiply":
            name += f"-{options['ROWS']}"
        variants[kernel.hash] = name, kernel

    triton.runtime.driver.set_active(AbsentDriver(capability))
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(tiling, "_launched", set()),
    ):
        yield variants


def open_ops(model, dtype, capability):
    ops = CudaOps(META, dtype, model.kv)
    ops.gpu = Gpu(capability, num_sms=132)
    ops.quantize_activations = model.narrow
    return ops


def empty(ops, *shape, dtype=None, skew=0):
    first, *rest = shape
    return torch.empty(skew + first, *rest, dtype=dtype or ops.activation_dtype, device=META)[skew:]


@cache
def matrix(ops, model, outputs, inputs, stacked=0):
    weight = empty(ops, outputs, inputs)
    if model.weights in GGUF_BLOCKS:
        size, nbytes = GGUF_BLOCKS[model.weights]
        blocks = empty(ops, outputs, inputs // size, nbytes, dtype=torch.uint8)
        weight = GGUFWeight(model.weights, blocks)
    elif model.weights:
        group = model.group or inputs
        codes = weight.to(torch.float8_e4m3fn if model.weights == "fp8" else torch.int8)
        scales = empty(ops, outputs, -(-inputs // group), dtype=torch.float32)
        order = empty(ops, inputs, dtype=torch.int32) if model.ordered else None
        weight = Quantized(model.weights, codes, scales, group, order=order)
    return ops.stack([weight] * stacked) if stacked else ops.pack(weight)


def step(ops, model, spans, skew):
    """The calls of one step. `skew` shifts every staged tensor and picks the layer."""
    tables = shuffled_tables([end for _, end in spans], model.heads.page_size)
    batch = make_batch(spans, tables, model.heads.page_size, META, skew)
    if model.encoder:
        encode(ops, model, batch)
        return
    if skew % 3:
        batch = replace(batch, common_pages=empty(ops, batch.decodes, dtype=torch.int32, skew=skew))
    x = empty(ops, len(batch.positions), model.hidden)
    if model.plain:
        normalize_and_sample(ops, model, x, len(spans), skew)
    (attend_to_latents if model.latent else attend)(ops, model, batch, skew)
    if model.experts:
        consult_experts(ops, model, x, batch, skew)
    elif model.plain:
        (ops.gelu_mul if model.softcap else ops.silu_mul)(empty(ops, len(x), 2 * model.mlp))
    else:
        weight = matrix(ops, model, 2 * model.mlp, model.hidden)
        ops.embed(weight, batch.positions)
        y = ops.gated_linear(x, weight, None, "gelu_pytorch_tanh" if model.softcap else "silu")
        y = ops.linear_for_norm(y, matrix(ops, model, model.hidden, model.mlp))
        ops.rms_norm(x, empty(ops, model.hidden, dtype=torch.float32), 1e-5, y)
    if model.state:
        recur(ops, model, x, batch, skew)
    if model.rank:
        groups = ops.group(batch.slots[:, None], 20)
        down = matrix(ops, model, 2 * model.rank, model.hidden, 20)
        up = matrix(ops, model, model.hidden // 2, model.rank, 20)
        halves = [[slice(n * at, n * (at + 1)) for n in (up.inputs, up.outputs)] for at in (0, 1)]
        slices = {str(at): LoRASlice(up, *half) for at, half in enumerate(halves)}
        ops.add_lora(x, torch.empty_like(x), LoRAStacks(down, slices), groups)


def encode(ops, model, batch):
    heads, tokens = model.heads, len(batch.positions)
    qkv = empty(ops, tokens, heads.qkv_width).split(
        [count * heads.size for count in (heads.queries, heads.kv, heads.kv)], dim=1
    )
    bias = empty(ops, heads.queries, 257, dtype=torch.float32)
    for more in ({}, {"bias": bias}, {"radius": 64, "softcap": 50.0}):
        ops.bidirectional_attention(*qkv, batch, BidirectionalHeads(heads.size, 0.1, **more))
    x, vector = empty(ops, tokens, model.hidden), empty(ops, model.hidden, dtype=torch.float32)
    ops.add_layer_norm(x, x, vector, vector, vector, 1e-5)
    for activation in get_args(PlainActivation):
        ops.activate(x, vector, activation)


def normalize_and_sample(ops, model, x, rows, skew):
    gains = empty(ops, model.hidden, dtype=torch.float32)
    ops.rms_norm(x, gains, 1e-5)
    ops.rms_norm(x, gains, 1e-5, torch.empty_like(x))
    if model.softcap:
        ops.scale(empty(ops, rows, model.vocabulary), 1.0, model.softcap)
    how = make_sampling([(1.0, 0, 1.0, 0.5)] * rows, META, skew)
    logits = empty(ops, rows, model.vocabulary, skew=skew)
    sampled = empty(ops, rows, dtype=torch.int32, skew=skew)
    requests, states = (empty(ops, 4, n, dtype=torch.int32) for n in (99, model.vocabulary))
    step_rows = make_rows([(0, 0, -1, [1])] * rows, META, skew)
    ops.prepare_inputs(requests, step_rows, model.heads.page_size)
    state = LogitsState(states, states.view(torch.float32), requests)
    for each in (logits, ops.process_logits(logits, step_rows, state)):
        ops.sample(each, how, sampled, how.uniform)
    ops.top_logprobs(logits, how.enabled, sampled, sampled, how.uniform, normalize=bool(skew))
    ops.commit_tokens(requests, step_rows, sampled, states)


def attend(ops, model, batch, skew):
    heads, layer = model.heads, skew % 2
    kv = empty(
        ops, 2, 2, heads.kv, 2, heads.page_size, ops.kv_width(heads.size), dtype=ops.kv_dtype
    )
    qkv = empty(ops, len(batch.positions), heads.qkv_width)
    ops.head_norm(qkv, empty(ops, heads.queries + heads.kv, heads.size, dtype=torch.float32), 1e-6)
    rope = empty(ops, 8, int(heads.size * model.turned), dtype=torch.float32)
    queries = ops.rope_and_store(qkv, rope, kv[:, layer], batch)
    scale, window = heads.size**-0.5, model.window * layer
    if heads.size == 512:  # Gemma 4 also shares KV, and its images look ahead.
        ops.rope_and_store(qkv[:, : queries.shape[1]], rope, kv[:, layer, :0], batch)
        ops.attention(queries, kv[:, layer], replace(batch, lookahead=batch.slots), scale, window)
    if model.sinks:  # One model is enough to build what context parallelism launches.
        logs = empty(ops, len(queries), heads.queries, dtype=torch.float32)
        share = replace(batch, lookahead=batch.slots, log_sum_exp=logs)
        ops.attention(queries, kv[:, layer], share, scale)
    sinks = empty(ops, heads.queries, dtype=torch.float32) if model.sinks else None
    ops.attention(queries, kv[:, layer], batch, scale, window, model.softcap, sinks)


def attend_to_latents(ops, model, batch, skew):
    heads, tokens = model.heads, len(batch.positions)
    kv = empty(ops, 2, 2, heads.page_size, model.latent + heads.size)[:, skew % 2]
    latent, key = empty(ops, tokens, kv.shape[2]).split([model.latent, heads.size], dim=1)
    rotated = empty(ops, tokens, heads.queries * heads.size)
    rope = empty(ops, 8, heads.size, dtype=torch.float32)
    rotated = ops.rope_and_store_latent(rotated, latent, key, rope, kv, batch)
    absorbing = matrix(ops, replace(model, weights=None), model.latent, 128, heads.queries)
    expanding = matrix(ops, replace(model, weights=None), 128, model.latent, heads.queries)
    queries, weights = empty(ops, tokens, heads.queries * 128), (absorbing, expanding)
    ops.projected_latent_attention(queries, rotated, kv, batch, weights, heads.queries, 0.1)
    count, size, top_k = model.indexer
    gains = empty(ops, size, dtype=torch.float32)
    ops.layer_norm(empty(ops, tokens, size), gains, gains, 1e-6)
    halves, keys = empty(ops, tokens, count * size).chunk(2, 1), empty(ops, 2, kv.shape[1], size)
    slots = ops.select_slots(*halves, empty(ops, tokens, count), keys, batch, top_k, 163840)
    absorbed = empty(ops, tokens, heads.queries * model.latent)
    ops.sparse_latent_attention(absorbed, rotated, kv, slots, heads.queries, 0.1)


def recur(ops, model, x, batch, skew):
    (heads, value_size, key_size), tokens = model.state, len(x)
    slots = empty(ops, len(batch.lengths), dtype=torch.int32, skew=skew)
    batch = replace(batch, state_slots=slots, draft_depths=slots)
    channels = heads * value_size + 16 * key_size
    inputs, gates = empty(ops, tokens, channels + 2 * heads).tensor_split([channels], dim=1)

    def floats(*shape):
        return empty(ops, *shape, dtype=torch.float32)

    for width, silu in ((3, False), (4, True)):
        weights = floats(width, channels), floats(channels)
        y = ops.causal_conv(inputs, *weights, floats(4, width - 1, channels), batch, silu)
    states = floats(4, 2, *model.state)[:, skew % 2]
    ops.gated_delta_rule(y, gates, floats(2, heads), states, batch)
    ops.selective_scan(y, gates[:, :heads], floats(5, heads), states, batch)
    for activation in ("identity", "relu", "silu"):
        ops.multiply(x, x, activation)
    ops.multiply(x, gates[:, :1], "sigmoid")


def consult_experts(ops, model, x, batch, skew):
    bias = empty(ops, model.experts, dtype=torch.float32) if model.routing.sigmoid else None
    choices, shares = ops.route(empty(ops, len(x), model.experts), model.routing, bias)
    pages = empty(ops, 2, 2, model.heads.page_size, model.routing.top_k, dtype=torch.int16)
    ops.store_routing(choices, pages[:, skew % 2], batch)
    groups = ops.group(choices, model.experts)
    stack = matrix(ops, model, 2 * model.mlp, model.hidden, model.experts)
    if model.sinks:
        y = ops.grouped_linear(ops.take(x, groups.token_rows), stack, groups)
        ops.add_grouped_bias(y, empty(ops, model.experts, y.shape[1], dtype=torch.float32), groups)
        y = ops.clamped_swiglu(y, 1.702, 7.0)
    else:
        y = ops.gated_experts(x, stack, groups, "silu")
    ops.combine(y, groups, shares)


def build(model, dtype, capability):
    ops = open_ops(model, dtype, capability)
    with compiling_instead_of_launching(capability) as variants:
        step(ops, model, WARM_UP, skew=0)
        warmed = set(variants)
        for skew, spans in enumerate(TRAFFIC):
            step(ops, model, spans, skew)
    return [describe(*variant) | {"late": key not in warmed} for key, variant in variants.items()]


def answer(line):
    """A target's builds, or the traceback of its failure."""
    try:
        model, dtype, capability = line.split()
        return build((MODELS | ENCODERS)[model], getattr(torch, dtype), int(capability))
    except Exception:
        return traceback.format_exc()


if __name__ == "__main__":
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):  # Triton prints the code that ptxas refuses.
            found = answer(line)
        print(json.dumps(found), flush=True)
