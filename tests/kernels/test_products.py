"""Matrix products with biases, by groups, by heads and on quantized weights."""

import pytest
import torch

from engine_kernels.ops import Groups
from tests.kernels.operands import REFERENCE, activations, assert_close, strided


def some_weight(ops, outputs, inputs):
    return (torch.randn(outputs, inputs) * inputs**-0.5).to(ops.weight_dtype)


def groups_of(sizes, spare, device):
    """Groups of these sizes, and then `spare` rows in none."""
    choices = [group for group, size in enumerate(sizes) for _ in range(size)] + [-1] * spare
    groups = REFERENCE.group(torch.tensor(choices, dtype=torch.int32)[:, None], len(sizes))
    return Groups(*(part.to(device) for part in (groups.starts, groups.sources, groups.places)))


@pytest.mark.parametrize(("rows", "outputs"), [(1, 64), (9, 131)])
def test_linear_adds_a_bias(ops, rows, outputs):
    weight, x = some_weight(ops, outputs, 48), activations(ops, rows, 48)
    bias = activations(ops, 1, outputs)[0]
    expected = REFERENCE.linear(x.float(), REFERENCE.pack(weight), bias.float()).to(x.dtype)
    y = ops.linear(strided(x, ops.device), ops.pack(weight), bias.to(ops.device))
    assert_close(y, expected)


GROUPS = {
    "experts-decode": ([0, 1, 0, 0, 1, 1, 0, 0], 0, 144, 64),
    "experts-prefill": ([150, 0, 7, 67, 1], 0, 40, 1024),
    "adapters-down": ([2, 0, 3, 1], 4, 16, 80),
    "adapters-up": ([2, 0, 3, 1], 4, 80, 16),
    "nobody": ([0, 0], 3, 16, 16),
}


@pytest.mark.parametrize("case", GROUPS)
def test_grouped_linear(ops, case):
    sizes, spare, outputs, inputs = GROUPS[case]
    weights, used = [some_weight(ops, outputs, inputs) for _ in sizes], sum(sizes)
    x = activations(ops, used + spare, inputs)
    x[used:] = torch.nan
    expected = REFERENCE.grouped_linear(
        x.float(), REFERENCE.stack(weights), groups_of(sizes, spare, "cpu")
    )
    y = ops.grouped_linear(
        strided(x, ops.device), ops.stack(weights), groups_of(sizes, spare, ops.device)
    )
    assert y.shape == expected.shape
    assert_close(y[:used], expected[:used].to(x.dtype))


@pytest.mark.parametrize(
    ("rows", "heads", "outputs", "inputs"), [(1, 3, 128, 32), (7, 4, 24, 48), (140, 2, 16, 512)]
)
def test_head_linear(ops, rows, heads, outputs, inputs):
    weights = [some_weight(ops, outputs, inputs) for _ in range(heads)]
    x = activations(ops, rows, heads * inputs)
    expected = REFERENCE.head_linear(x.float(), REFERENCE.stack(weights)).to(x.dtype)
    assert_close(ops.head_linear(strided(x, ops.device), ops.stack(weights)), expected)
