import math

import pytest

from benchmarks.gpu.ranks import layouts, logprob_error
from engine.config import make_config


@pytest.mark.parametrize("count", [2, 3, 4, 6, 8])
def test_every_layout_uses_every_device(count):
    configs = [make_config(model="m", **flags) for flags in layouts(count).values()]
    assert [config.devices_per_replica for config in configs] == [count] * (6 - count % 2)


def test_replies_are_compared_only_until_they_part():
    expected = [[(1, -1.0), (2, -2.0), (3, -3.0), (4, -4.0), (5, -5.0)]]
    late = [[(1, -1.25), (2, -2.0), (9, -3.0), (9, -9.0), (9, -9.0)]]
    assert logprob_error(late, expected) == 0.25
    assert logprob_error([[(9, -1.0), *expected[0][1:]]], expected) == math.inf
