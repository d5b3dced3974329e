"""Published layouts give back the numbers that were packed, or are refused by name."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from engine.errors import EngineError
from engine.models.quantization import Quantizer
from engine.models.weight_loader import WeightLoader
from engine_kernels.weights import dequantize
from tests.quantization.checkpoints import (
    awq,
    compressed_config,
    gptq,
    pack_quantized,
    saved,
    unpacked,
)
from tests.support.weights import some_quantized

MODULE, OUTPUTS, INPUTS = "model.layers.0.self_attn.k_proj", 144, 160
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
PACKED = partial(compressed_config, "pack-quantized")


def some(format, **how):
    torch.manual_seed(0)
    return some_quantized(format, OUTPUTS, INPUTS, **how)


def read(folder, config, tensors, setting=None):
    """Every tensor must be used."""
    checkpoint = saved(folder, {f"{MODULE}.{name}": value for name, value in tensors.items()})
    loader = WeightLoader(Mock(device="cpu"), checkpoint, Quantizer(setting, config))
    weight = loader.quantizer.read(checkpoint, MODULE, OUTPUTS, INPUTS)
    loader.finish()
    checkpoint.finish()
    return weight


LAYOUTS = {
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
        awq,
        some("int4", group=32, zeros=True),
    ),
    "gptq": (GPTQ, gptq, some("int4", group=64, zeros=True)),
    "gptq-desc-act": (GPTQ, gptq, some("int4", group=64, zeros=True, order=True)),
    "gptq-v2": (
        GPTQ | {"checkpoint_format": "gptq_v2"},
        partial(gptq, version=2),
        some("int4", group=64, zeros=True),
    ),
    "gptq-8-by-channel": (GPTQ | {"bits": 8, "group_size": -1}, gptq, some("int8", zeros=True)),
    "packed": (PACKED(num_bits=4, group_size=32), pack_quantized, some("int4", group=32)),
    "packed-zeros-order": (
        PACKED(num_bits=4, group_size=32, symmetric=False, actorder="group"),
        pack_quantized,
        some("int4", group=32, zeros=True, order=True),
    ),
    "packed-8": (
        PACKED(strategy="channel", symmetric=False),
        pack_quantized,
        some("int8", zeros=True),
    ),
    "int": (
        compressed_config("int-quantized", symmetric=False),
        unpacked,
        some("int8", zeros=True),
    ),
    "float": (compressed_config("float-quantized", type="float"), unpacked, some("fp8")),
    "fp8-by-channel": ({"quant_method": "fbgemm_fp8"}, unpacked, some("fp8")),
    "modelopt-by-channel": (
        MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        unpacked,
        some("fp8"),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_back_what_was_packed(tmp_path, name):
    config, pack, weight = LAYOUTS[name]
    found = read(tmp_path, config, pack(weight))
    assert (found.format, found.group) == (weight.format, weight.group)
    assert torch.equal(dequantize(found), dequantize(weight))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_fp8_scale_serves_a_tensor_whose_activation_scales_are_not_needed(tmp_path, shape):
    codes, scale = some("fp8").codes, torch.full(shape, 0.25)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": scale, "output_scale": scale}
    assert torch.equal(dequantize(read(tmp_path, FP8, tensors)), codes.float() / 4)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (FP8 | {"weight_block_size": [128, 128]}, "weight_scale_inv"),
        (
            compressed_config("float-quantized", type="float", block_structure=[128, 128]),
            "weight_scale",
        ),
    ],
)
def test_the_last_fp8_blocks_may_be_short(tmp_path, config, name):
    codes, scales = some("fp8").codes, torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    expected = codes.float() * scales.kron(torch.ones(128, 128))[:OUTPUTS, :INPUTS]
    assert torch.equal(
        dequantize(read(tmp_path, config, {"weight": codes, name: scales})), expected
    )


def test_modelopts_blocks_have_scales_of_four_axes_and_its_fp4_is_refused(tmp_path):
    codes, scales = some("fp8").codes, torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    tensors = {"weight": codes, "weight_scale": scales.view(2, 1, 2, 1)}
    found = read(tmp_path, MODELOPT | {"quant_algo": "fp8_pb_wo"}, tensors)
    expected = codes.float() * scales.kron(torch.ones(128, 128))[:OUTPUTS, :INPUTS]
    assert torch.equal(dequantize(found), expected)
    with pytest.raises(EngineError, match="NVFP4"):
        Quantizer(None, MODELOPT | {"quant_algo": "NVFP4"})


@pytest.mark.parametrize("config", [GPTQ, FP8, PACKED()])
def test_a_module_that_was_left_alone_is_read_as_it_is(tmp_path, config):
    weight = torch.randn(OUTPUTS, INPUTS)
    assert torch.equal(read(tmp_path, config, {"weight": weight}, config["quant_method"]), weight)


def test_a_target_by_name_comes_before_one_by_class(tmp_path):
    config, weight = PACKED(num_bits=4, group_size=32), some("int8")
    config["config_groups"]["group_1"] = {"targets": ["re:.*k_proj$"], "weights": {"num_bits": 8}}
    assert torch.equal(
        dequantize(read(tmp_path, config, pack_quantized(weight))), dequantize(weight)
    )


def test_an_unused_bias_passes_only_if_it_is_zero(tmp_path):
    tensors = gptq(some("int4", group=64, zeros=True))
    read(tmp_path, GPTQ, tensors | {"bias": torch.zeros(OUTPUTS)})
    with pytest.raises(EngineError, match=r"no use for .*k_proj\.bias"):
        read(tmp_path, GPTQ, tensors | {"bias": torch.ones(OUTPUTS)})


def test_what_changes_the_numbers_changes_the_identity():
    configs = [GPTQ, GPTQ | {"checkpoint_format": "gptq_v2"}, GPTQ | {"group_size": 32}, FP8]
    identities = [Quantizer(None, config).identity for config in configs]
    assert len({*identities, ""}) == 5
    assert Quantizer(None, GPTQ | {"model_name_or_path": "/a"}).identity == identities[0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not one of awq"),
        ({"bits": 4}, "quant_method None"),
        (GPTQ | {"bits": 3}, r"3.*bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"group_size": 32}, r"qzeros.* the config needs"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (compressed_config("nvfp4-pack-quantized"), "nvfp4"),
        (PACKED(type="float", num_bits=4), "8 bits"),
        (PACKED(targets=["re:("]), r"'re:\(' is not valid"),
        (PACKED() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (PACKED() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, config, cause):
    with pytest.raises(EngineError, match=cause):
        read(tmp_path, config, gptq(some("int4", group=64, zeros=True)))


def test_uneven_groups_and_unexplained_modules_are_refused(tmp_path):
    weight = some("int4", group=64, zeros=True)
    with pytest.raises(EngineError, match="g_idx' does not make groups of 64"):
        read(tmp_path, GPTQ, gptq(replace(weight, group=80)))
    with pytest.raises(EngineError, match="k_proj is quantized, but no target"):
        read(tmp_path, PACKED(targets=["re:.*q_proj"]), pack_quantized(weight))


def test_a_quantized_checkpoint_is_not_quantized_again():
    with pytest.raises(EngineError, match=r"int8 cannot apply.*already in gptq"):
        Quantizer("int8", GPTQ)
