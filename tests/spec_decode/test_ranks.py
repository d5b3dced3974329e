"""Drafts over several ranks change no bit of a reply."""

import asyncio

import pytest

from engine.protocol import messages as m
from engine.worker.spec_decode.ranks import _Leader
from tests.distributed.conftest import ranks  # noqa: F401
from tests.distributed.layouts import DP, EP, PP, TP, split_core
from tests.spec_decode import test_hybrid_mtp, test_mtp
from tests.spec_decode.heads import Eagle
from tests.spec_decode.test_draft_model import refusal
from tests.support.families import make_model, save
from tests.support.models import prompt

pytestmark = pytest.mark.usefixtures("eager", "ranks")

full = pytest.mark.full
PROMPTS = prompt(40), prompt(7, 1), prompt(21, 2)
SETTINGS = {"max_num_batched_tokens": 32, "max_num_seqs": 3}


async def compare(folder, layout, speculate, length=8, predicts=False, **settings):
    """Returns the stats with drafts. A prediction has every fifth token wrong."""
    async with split_core(folder, layout, **SETTINGS | settings) as core:
        expected = await asyncio.gather(*(core.generate(p, length) for p in PROMPTS))
    guesses = [[t * (i % 5 < 4) for i, t in enumerate(e.tokens) if predicts] for e in expected]
    async with split_core(folder, layout, speculate=speculate, **SETTINGS | settings) as core:
        pairs = zip(PROMPTS, guesses, strict=True)
        answers = await asyncio.gather(*(core.generate(p, length, prediction=g) for p, g in pairs))
        assert answers == expected
        await core.command(m.Sleep())
        await core.command(m.Wake())
        assert await core.generate(PROMPTS[1], length) == expected[1]
        return await core.settle()


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_5_text", PP),
        pytest.param("qwen3_5_text", TP, marks=full),
        pytest.param("qwen3_5_text", TP | PP, marks=full),
        pytest.param("llama", TP | PP, marks=full),
        pytest.param("gemma2", PP, marks=full),
        pytest.param("mixtral", EP, marks=full),
        pytest.param("qwen3_next", DP, marks=full),
    ],
    ids=str,
)
async def test_a_prediction_and_ngrams(tmp_path, family, layout):
    stats = await compare(save(make_model(family), tmp_path), layout, "ngram", 30, predicts=True)
    assert 10 < stats.accepted_tokens < stats.drafted_tokens


@full
@pytest.mark.parametrize("layout", [TP, PP], ids=str)
async def test_a_draft_model_with_too_few_pages_for_all_requests(tiny, near, layout):
    stats = await compare(tiny, layout, near, 40, device_cache_tokens=128)
    assert 10 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize(
    "layout",
    [
        TP,
        pytest.param(TP | PP, marks=full),
        pytest.param({"pp": 3, "pp_buffer_stages": 1}, marks=full),
        pytest.param({"cp": 2}, marks=full),
        pytest.param(TP | {"enable_sequence_parallel": True, "overlap_min_tokens": 4}, marks=full),
    ],
    ids=str,
)
async def test_an_eagle_head_gets_the_states_of_every_stage(deep, tmp_path, drafted, layout):
    eagle = Eagle(deep.model, [1, 4, 6])
    await compare(deep.folder, layout, eagle.save(tmp_path), 6)
    assert drafted
    for tokens, drafts in drafted:
        eagle.check(tokens, drafts)


@full
@pytest.mark.parametrize("layout", [TP, PP, EP | PP, DP], ids=str)
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text"])
async def test_an_mtp_head(tmp_path, drafted, family, layout):
    if family == "deepseek_v3":
        reference = test_mtp.Reference(tmp_path, modules=2)
    else:
        reference = test_hybrid_mtp.Reference(family, tmp_path)
    await compare(tmp_path, layout, "mtp")
    assert drafted
    for tokens, drafts in drafted:
        reference.check(tokens, drafts)


@full
async def test_only_one_rank_chooses_and_its_refusal_is_everyones(tiny, tmp_path, monkeypatch):
    leaders, start = [], _Leader.__init__
    monkeypatch.setattr(_Leader, "__init__", lambda *args: leaders.append(start(*args)))
    async with split_core(tiny, TP | PP, speculate="ngram"):
        assert len(leaders) == 1
    wider = save(make_model("llama", vocab_size=300), tmp_path)
    (wider / "tokenizer.json").unlink()
    assert "its vocabulary has 300 tokens" in await refusal(tiny, speculate=wider, **PP)
