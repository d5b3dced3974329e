"""In a large step, each rank keeps only its own tokens between the products."""

import asyncio
from collections import Counter

import pytest

from engine import EngineError
from engine.distributed.collectives import ProcessGroup
from tests.distributed.layouts import CP, EP, PP, SP, TP, split_core
from tests.support.adapters import save_lora
from tests.support.families import FAMILIES, HYBRIDS, make_model, save
from tests.support.models import logprob_error, prompt

pytestmark = pytest.mark.usefixtures("ranks")

DOCUMENT = prompt(53)
SWEEP = [(family, TP) for family in (*FAMILIES, *HYBRIDS) if family != "gemma4_text"]
SWEEP += [("gemma2", TP | PP), ("deepseek_v3", EP | CP)]


async def answers(folder, layout):
    """The three steps of a prompt have one shape, so that on the CPU one is replayed."""
    async with split_core(folder, layout, max_num_batched_tokens=17) as core:
        scored = await core.generate(DOCUMENT, 1, prompt_logprobs=0, cache_salt="scored")
        alone = await core.generate(DOCUMENT, 4)
        several = await asyncio.gather(*(core.generate(prompt(9 * n, n), 4) for n in (1, 2, 3)))
    return alone, several, scored.outputs[0].prompt_logprobs


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3", {"tp": 3}), *(pytest.param(*case, marks=pytest.mark.full) for case in SWEEP)],
    ids=str,
)
async def test_it_changes_no_bit(tmp_path, family, layout):
    model = make_model(family)
    split = await answers(save(model, tmp_path), SP | layout)
    assert logprob_error(model, DOCUMENT, split[0]) < 0.001
    assert split == await answers(tmp_path, layout)


async def test_gemma_4_is_refused(tmp_path):
    with pytest.raises(EngineError, match="enable_sequence_parallel cannot serve Gemma 4"):
        async with split_core(save(make_model("gemma4_text"), tmp_path), SP):
            pass


async def test_only_a_large_step_goes_without_all_reduces(tmp_path, monkeypatch):
    calls, all_reduce = Counter(), ProcessGroup.all_reduce

    def count(group, x):
        calls[len(x)] += group.rank == 0
        all_reduce(group, x)

    model = make_model("llama")
    adapted = save_lora(model, tmp_path / "lora", target_modules=["q_proj", "o_proj", "up_proj"])
    async with split_core(save(model, tmp_path / "model"), SP, enforce_eager=True) as core:
        adapter = await core.load_adapter(tmp_path / "lora")
        assert (
            logprob_error(adapted, DOCUMENT, await core.generate(DOCUMENT, adapter=adapter)) < 1e-3
        )
        monkeypatch.setattr(ProcessGroup, "all_reduce", count)
        for length in (7, 8):
            await core.generate(prompt(length, length), 1)
    assert (calls[7], calls[8]) == (3, 1)  # the embedding's, and the first layer's two
