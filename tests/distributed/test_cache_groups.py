"""Windows and recurrent state over several ranks, each of which stores its own shard."""

import pytest

from tests.distributed.layouts import CP, EP, HALVES, PP, TP, split_core
from tests.support.core import open_core
from tests.support.families import make_model, save
from tests.support.models import prompt

full = pytest.mark.full
GEMMA = {"num_hidden_layers": 6, "sliding_window_pattern": 3}


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("qwen3_5_text", {}, PP),
        pytest.param("qwen3_5_moe_text", {}, EP, marks=full),
        pytest.param("lfm2", {}, {"pp": 3}, marks=full),  # two stages have no KV
        pytest.param("gemma3_text", GEMMA, TP, marks=full),
        pytest.param("gemma3_text", GEMMA, PP, marks=full),
        pytest.param("gemma3_text", GEMMA, CP, marks=full),
        pytest.param("qwen3_5_text", {}, CP, marks=full),
        pytest.param("qwen3_5_moe_text", {}, HALVES, marks=full),
    ],
)
async def test_they_hit_after_a_restart(family, changes, layout, ranks, tmp_path):
    model, tokens = save(make_model(family, **changes), tmp_path / "model"), prompt(150)
    async with open_core(model, dtype="float32") as core:
        expected = await core.generate(tokens, 45, temperature=0)
    async with split_core(model, layout, disk_cache_dir=tmp_path / "cache") as core:
        assert core.ready.result().model.cache_group
        cold = await core.generate(tokens, 45, temperature=0)
    async with split_core(model, layout, disk_cache_dir=tmp_path / "cache") as core:
        warm = await core.generate(tokens, 45, temperature=0)
        following = await core.generate([*tokens, *cold.tokens, 1])
        branch = await core.generate([*tokens[:100], 1])  # recomputed over pages that it hit
        assert branch == await core.generate([*tokens[:100], 1], cache_salt="cold")
        await core.settle()
    assert cold.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert (warm, warm.cached) == (cold, {"disk": 128 if layout is CP else 144})
    assert sum(following.cached.values()) == 192
