"""Writing weights in the published layouts, one field at a time as their packers do."""

import torch
from safetensors.torch import save_file

from engine.models.checkpoint import Safetensors


def saved(folder, tensors):
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return Safetensors(folder)


def words(fields, bits, order=None):
    """Pack each row's signed fields, made unsigned. Field i of a word is its order[i]th."""
    count = 32 // bits
    fields = (fields.long() + 2 ** (bits - 1)).unflatten(1, (-1, count))
    return sum(fields[..., k] << bits * i for i, k in enumerate(order or range(count))).int()


def _natural(weight):
    """The codes in the order of the inputs, and each input's group."""
    inputs = torch.arange(weight.shape[1])
    places = inputs if weight.order is None else weight.order.argsort()
    return weight.codes[:, places], (places // weight.group).int()


def awq(weight):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(weight.codes.T, 4, order),
        "qzeros": words(weight.zeros.T, 4, order),
        "scales": weight.scales.T.half(),
    }


def gptq(weight, version=1):
    bits, (codes, group_of) = int(weight.format[3:]), _natural(weight)
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words(weight.zeros.T.long() - (2 - version), bits),
        "scales": weight.scales.T.half(),
        "g_idx": group_of,
    }


def pack_quantized(weight):
    bits, (codes, group_of) = int(weight.format[3:]), _natural(weight)
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": weight.scales.half(),
        "weight_shape": torch.tensor(weight.shape),
    }
    if weight.zeros is not None:
        tensors["weight_zero_point"] = words(weight.zeros.T, bits).T
    return tensors if weight.order is None else tensors | {"weight_g_idx": group_of}


def unpacked(weight):
    tensors = {"weight": weight.codes, "weight_scale": weight.scales}
    return tensors if weight.zeros is None else tensors | {"weight_zero_point": weight.zeros}


def compressed_config(layout, targets=("Linear",), **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": list(targets), "weights": weights}},
        "ignore": ["lm_head"],
    }
