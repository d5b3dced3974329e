"""What the CUDA backend launches compiles for real GPUs, once, into sound machine code."""

import json
import os
import sys
from functools import cache
from subprocess import PIPE, Popen

import pytest

pytest.importorskip("triton")

from tests.kernels.builds import MODELS
from tests.kernels.disassembly import ATTENTION

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227}
HALVES = ("bfloat16", "float16")
QUICK = [("llama-8b", "bfloat16", 90)]
# GPUs before sm_90 share their tiles, so each head size meets only one or two of them.
WIDE = [
    ("deepseek", "bfloat16", 90),
    ("llama-fp8", "float16", 80),
    *((model, "bfloat16", 90) for model in MODELS if MODELS[model].plain),
    *((model, "bfloat16", 90) for model in ("llama-int4", "llama-int8", "llama-lora")),
    *((model, "bfloat16", 86) for model in ("llama-405b", "phi-mini", "tiny", "deepseek")),
    *((model, "bfloat16", 86) for model in ("gemma-int8", "smollm-int4", "mixtral-int4")),
    ("llama-w8a8-blocks", "bfloat16", 90),
    ("llama-w8a8-int8", "bfloat16", 80),
    ("deepseek-shard-fp8", "bfloat16", 90),
    ("gpt-oss", "bfloat16", 90),
    *((model, "float16", 90) for model in ("llama-q8_0", "llama-q6_k", "mixtral-q4_k")),
    *((model, "bfloat16", 86) for model in ("llama-q4_0", "llama-q5_k", "smollm-q5_0")),
    ("qwen3.5", "bfloat16", 90),
    ("nemotron", "bfloat16", 90),
    ("smollm-135m", "bfloat16", 80),
    ("llama-8b", "float16", 90),
    ("gemma-9b", "float16", 89),
    ("llama-8b", "float32", 90),
    ("gemma-9b", "float32", 86),
    ("gemma4-31b", "bfloat16", 86),
]


def over(keep=lambda model, dtype, gpu: True):
    targets = [
        pytest.param(target, marks=() if target in QUICK else pytest.mark.full)
        for target in dict.fromkeys(QUICK + WIDE)
        if keep(MODELS[target[0]], *target[1:])
    ]
    return pytest.mark.parametrize("target", targets, ids=lambda t: "{}-{}-sm{}".format(*t))


@pytest.fixture(scope="module")
def compile_for():
    """One process compiles every target, so what they have in common is done once."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # The code is the same, and comes sooner.
    command = [sys.executable, "-m", "tests.kernels.builds"]
    with Popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True) as compiler:

        @cache
        def ask(target):
            print(*target, file=compiler.stdin, flush=True)
            return json.loads(compiler.stdout.readline())

        yield ask


@pytest.fixture
def builds(compile_for, target):
    found = compile_for(target)
    assert isinstance(found, list), found
    return found


def named(builds, *names):
    found = [build for build in builds if build["name"] in names]
    assert {build["name"] for build in found} == set(names)
    return found


def loops_over(build, prefix):
    return [name for name in build["looped"] if name.startswith(prefix)]


@over()
def test_every_variant_fits_in_shared_memory(builds, target):
    assert max(build["shared_bytes"] for build in builds) <= SHARED_KIB[target[2]] * 1024


@over()
def test_one_mixed_step_compiles_all_that_any_step_launches(builds):
    assert [build["name"] for build in builds if build["late"]] == []


@over(lambda model, dtype, gpu: dtype in HALVES and gpu == 90)
def test_no_loop_spills_registers(builds, target):
    for build in builds:
        if build["name"] in ATTENTION:
            # Sums that wait for a segment's end may be parked, and a few addresses are read back.
            moves = [name for name in build["steady"] if name.startswith(("LDL", "STL"))]
            limit = 0 if target[0] == "llama-8b" else 0.06 * len(build["steady"])
            assert build["steady"] and len(moves) <= limit, build["name"]
            continue
        assert not loops_over(build, ("LDL", "STL")), build["name"]
        # Triton 3.6 parks a few of prefill's output addresses until its loops have ended.
        assert build["spilled_bytes"] <= 64, build["name"]


@over()
def test_no_sum_in_attention_follows_a_layout(builds):
    """With runs of more than four, Triton deals a product's terms to other instructions."""
    for build in builds:
        if build["name"] in (*ATTENTION, "fold_parts"):
            assert build["longest_sum"] == 2 * (build["name"] in ATTENTION), build["name"]
            assert max(build["operand_runs"], default=0) <= 4, build["name"]


@over(lambda model, dtype, gpu: dtype in HALVES)
def test_attention_uses_the_matrix_units(builds, target):
    assert all(loops_over(build, ("HMMA", "HGMMA")) for build in named(builds, "decode"))
    if target[0] == "gemma4-31b":  # Heads of 512 leave registers only for short tiles.
        assert all(loops_over(build, "HMMA") for build in named(builds, "prefill"))
        return
    for build in named(builds, "prefill", *[] if MODELS[target[0]].latent else ["cascade_attend"]):
        assert loops_over(build, "HGMMA" if target[2] == 90 else "HMMA"), build["name"]


@over(lambda model, dtype, gpu: dtype in HALVES)
def test_attention_copies_pages_16_bytes_at_a_time_while_it_computes(builds, target):
    for build in named(builds, "decode", "prefill"):
        # A block of these models' heads does not hold 16 bytes for each thread.
        width = "LDGSTS" if target[0] in ("tiny", "smollm-int4") else ".128"
        assert any(width in copy for copy in loops_over(build, "LDGSTS")), build["name"]
        assert build["copies_left_in_flight"] >= 2, build["name"]


@over(lambda model, dtype, gpu: not (model.plain or model.state))
def test_products_copy_all_that_they_read_ahead_of_the_matrix_units(builds):
    found = [build for build in builds if build["name"].startswith("multiply")]
    assert any(build["looped"] for build in found)
    for build in found:
        assert build["matrix_instructions"], build["name"]
        if build["looped"]:  # The loop of a short segment is unrolled.
            assert build["copies_left_in_flight"] >= 1, build["name"]
            assert any(".128" in copy for copy in loops_over(build, "LDGSTS")), build["name"]
            assert not loops_over(build, ("LDG.", "I2F", "STS")), build["name"]


@over(lambda model, dtype, gpu: not model.plain and not model.latent)
def test_all_tiles_of_a_product_use_one_matrix_instruction(builds, target):
    """Only its width may differ. Another family or depth might round differently."""
    found = [build for build in builds if build["name"].startswith("multiply")]
    ((family, kinds),) = {tuple(each) for build in found for each in build["matrix_instructions"]}
    assert family == ("wgmma" if target[2] == 90 else "mma")
    assert kinds.startswith("k32" if MODELS[target[0]].narrow else "k16")


@over(lambda model, dtype, gpu: model == MODELS["llama-8b"] and dtype in HALVES and gpu == 90)
def test_row_kernels_move_16_bytes_at_a_time(builds):
    for build in named(builds, "rms_norm", "head_norm", "gate", "rope_and_store"):
        narrow = {access for access in build["memory_accesses"] if ".v4." not in access}
        assert narrow <= {"ld.global.b32"}, build["name"]  # Positions and slots.


@over(lambda model, dtype, gpu: (model, dtype, gpu) == (MODELS["llama-8b"], "bfloat16", 90))
def test_three_decode_programs_share_an_h100_processor(builds):
    (decode,) = named(builds, "decode")
    assert 3 * (decode["shared_bytes"] + 1024) <= 228 * 1024
    assert 3 * 128 * decode["registers"] <= 65536


@pytest.mark.full
@pytest.mark.parametrize(
    "target",
    [
        ("minilm", "float16", 90),
        ("embeddinggemma", "bfloat16", 86),
        ("embeddinggemma", "float32", 86),
    ],
    ids=lambda t: "{}-{}-sm{}".format(*t),
)
def test_an_encoders_kernels_compile_once_and_fit(builds, target):
    named(builds, "bidirectional_attention", "add_layer_norm", "activate")
    assert not any(build["late"] for build in builds)
    assert max(build["shared_bytes"] for build in builds) <= SHARED_KIB[target[2]] * 1024
