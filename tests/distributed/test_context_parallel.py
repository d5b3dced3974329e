"""With cp, each rank keeps every Nth position of a sequence."""

import asyncio

import pytest

from engine import EngineError
from engine.config import make_config
from engine.protocol import messages as m
from tests.distributed.layouts import CP, EP, PP, split_core
from tests.support.families import FAMILIES, HYBRIDS, make_model, save
from tests.support.models import logprob_error, prompt

pytestmark = pytest.mark.usefixtures("ranks")

DOCUMENT = prompt(85)
CASES = [("gpt_oss", CP)]  # sinks, a window, and a bias after attention
SPARSE = "deepseek_v32", "glm_moe_dsa"
SWEEP = [(name, CP) for name in (*FAMILIES, *HYBRIDS) if name not in ("gpt_oss", *SPARSE)]
SWEEP += [("llama", {"cp": 4}), ("qwen3", CP | {"tp": 4}), ("deepseek_v3", CP | EP | PP)]


@pytest.mark.parametrize(
    ("family", "layout"),
    CASES + [pytest.param(*case, marks=pytest.mark.full) for case in SWEEP],
    ids=str,
)
async def test_a_split_context_is_right_and_the_same_in_any_batch(tmp_path, family, layout):
    model = make_model(family)
    async with split_core(save(model, tmp_path), layout, max_num_batched_tokens=37) as core:
        alone = await core.generate(DOCUMENT, 5)
        assert logprob_error(model, DOCUMENT, alone) < 0.001
        short = [prompt(length, length) for length in (1, 2, 19)]  # some ranks have none of these
        again, *others = await asyncio.gather(*(core.generate(p, 5) for p in (DOCUMENT, *short)))
    assert again == alone
    for tokens, answer in zip(short, others, strict=True):
        assert logprob_error(model, tokens, answer) < 0.001


async def test_two_ranks_serve_twice_the_context_of_one_pool(tmp_path, ranks):
    model, tokens = make_model("deepseek_v3"), prompt(120)
    async with split_core(save(model, tmp_path), {}, device_cache_tokens=64) as core:
        assert core.ready.result().max_total_tokens == 64
        one_pool = 4 * (await core.settle()).page_bytes
    async with split_core(tmp_path, CP, device_cache_tokens=64) as core:
        answer, ready = await core.generate(tokens, 8), core.ready.result()
    assert ready.max_total_tokens == 128
    assert logprob_error(model, tokens, answer) < 0.001
    assert ranks[0].rank.worker.loaded.runner.pages.nbytes < 1.05 * one_pool
    restart = m.StartCore(make_config(model="m", **CP), "").pinned_to(ready)
    assert restart.config.device_cache_tokens == 64


@pytest.mark.full
async def test_drafts_routes_and_quantized_pages_are_as_on_one_device(tmp_path):
    folder, replies = save(make_model("mixtral"), tmp_path), []
    for layout in ({}, CP | {"speculate": "ngram"}):
        async with split_core(folder, layout, kv_cache_dtype="int8") as core:
            guess = replies[0].tokens if replies else []
            replies.append(await core.generate(DOCUMENT, 40, prediction=guess, temperature=0))
            replies.append(await core.generate(DOCUMENT, 1, routed_experts=True))
            stats = await core.settle()
    assert stats.accepted_tokens > 0
    assert replies[2].logprobs == pytest.approx(replies[0].logprobs, abs=0.01)
    assert replies[3].outputs[0].extra == replies[1].outputs[0].extra


async def test_sparse_attention_is_refused(tmp_path):
    with pytest.raises(EngineError, match="cp cannot serve sparse attention"):
        async with split_core(save(make_model(SPARSE[0]), tmp_path), CP):
            pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (CP | {"tp": 3}, "cp 2 must divide tp 3"),
        ({"cp": 3}, "cp"),
        (CP | {"attention_backend": "flashinfer", "deterministic": False}, "cp needs attention_b"),
    ],
    ids=str,
)
def test_settings_that_cannot_split_a_context_are_refused(settings, cause):
    with pytest.raises(EngineError, match=cause):
        make_config(model="m", **settings)
