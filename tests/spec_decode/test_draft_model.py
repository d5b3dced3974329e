"""A draft model: that it drafts what it should, and lives with the rest of the engine."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineError
from engine.protocol import messages as m
from engine.worker.spec_decode import draft_model as small_model
from engine.worker.spec_decode.recurrent_draft_model import RecurrentDraftProposer
from tests.support.core import open_core
from tests.support.families import HYBRIDS, edit_config, edit_tensors, make_model, save
from tests.support.models import prompt, save_tiny_model

pytestmark = pytest.mark.usefixtures("eager")


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_p": 0.9}])
async def test_a_model_that_drafts_for_itself_is_always_right(tiny, sampling):
    async with open_core(tiny, speculate=tiny, max_num_seqs=1) as core:
        for length in (5, 100, 140):
            await core.generate(prompt(length), 60, **sampling)
        stats = await core.settle()
    assert stats.accepted_tokens == stats.drafted_tokens > 120
    assert stats.steps < 60


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.full] * (f != "qwen3_5_text")) for f in HYBRIDS]
)
async def test_one_with_recurrent_layers_recovers_from_wrong_drafts(tmp_path, family, monkeypatch):
    """It drafts for itself, and the third token of each draft is then spoiled."""
    folder, draft, made = save(make_model(family), tmp_path), RecurrentDraftProposer.draft, []

    async def spoiling(self, counts):
        drafts = await draft(self, counts)
        made.extend((seq.tokens.copy(), each) for seq, each in drafts.items())
        return {seq: [t ^ (i == 2) for i, t in enumerate(each)] for seq, each in drafts.items()}

    monkeypatch.setattr(RecurrentDraftProposer, "draft", spoiling)
    monkeypatch.setattr(RecurrentDraftProposer, "max_sequences", 2)
    prompts = prompt(5), prompt(100, 1), prompt(9, 2)
    async with open_core(folder, speculate=folder, max_num_seqs=3) as core:
        answers = await asyncio.gather(*(core.generate(each, 30) for each in prompts))
        stats = await core.settle()
    assert 20 < stats.accepted_tokens < stats.drafted_tokens
    texts = {each[0]: each + answer.tokens for each, answer in zip(prompts, answers, strict=True)}
    for tokens, drafts in made:
        assert texts[tokens[0]][len(tokens) :][: len(drafts)] == drafts


async def test_it_catches_up_in_pieces_and_keeps_pages_of_its_own(tiny, read):
    async with open_core(tiny, speculate=tiny, max_num_seqs=1) as core:
        await core.generate(prompt(600), 1)
        assert read == []
        for again, salt in [(False, None), (True, None), (False, "other")]:
            await core.generate(prompt(600), 40, cache_salt=salt)
            assert max(read) <= 64
            assert (sum(read) < 100) == again
            read.clear()
        await core.ask(m.ClearCache)
        await core.generate(prompt(600), 40)
    assert sum(read) > 600


async def test_catching_up_waits_until_the_model_has_earned_it_time(tiny, read, monkeypatch):
    monkeypatch.setattr(small_model, "_PREFILL_SHARE", 1e-9)
    async with open_core(tiny, speculate=tiny) as core:
        await core.generate(prompt(600), 40)
    assert read == [64]


async def test_it_stops_at_the_end_of_its_own_context(tiny, tmp_path):
    short = save_tiny_model(tmp_path, max_position_embeddings=48)
    async with open_core(tiny, speculate=short) as core:
        assert len((await core.generate(prompt(10), 90)).tokens) == 90
        stats = await core.settle()
    assert 20 < stats.accepted_tokens == stats.drafted_tokens < 38


async def test_it_sleeps_and_wakes_and_outlives_an_update(tiny, near):
    async with open_core(near) as core:
        updated = await core.generate(prompt(40), 40)
    async with open_core(tiny, speculate=tiny) as core:
        before = await core.generate(prompt(40), 40)
        await core.command(m.Sleep())
        await core.command(m.Wake())
        assert await core.generate(prompt(40), 40) == before
        stats = await core.settle()
        assert stats.accepted_tokens == stats.drafted_tokens > 50
        await core.command(m.LoadWeights(str(near)))
        assert await core.generate(prompt(40), 40) == updated


@pytest.mark.parametrize("drafter_is_padded", [False, pytest.param(True, marks=pytest.mark.full)])
async def test_vocabularies_may_differ_in_their_padding(tiny, tmp_path, drafter_is_padded):
    padded = edit_config(shutil.copytree(tiny, tmp_path / "padded"), vocab_size=300)
    tensors = load_file(padded / "model.safetensors")
    tables = {name: torch.cat([t, -t[:41]]) for name, t in tensors.items() if len(t) == 259}
    edit_tensors(padded, tables)
    model, drafter = (tiny, padded) if drafter_is_padded else (padded, tiny)
    answers = []
    for speculate in ("off", drafter):
        async with open_core(model, speculate=speculate) as core:
            answers.append(await core.generate(prompt(20), 60, temperature=0))
            stats = await core.settle()
    assert answers[0] == answers[1]
    assert drafter_is_padded or max(answers[0].tokens[:-2]) >= 259
    assert 10 < stats.accepted_tokens < stats.drafted_tokens


async def refusal(model, **settings):
    with pytest.raises(EngineError) as error:
        async with open_core(model, **settings):
            pass
    return str(error.value)


async def test_a_draft_that_cannot_serve_is_refused_by_name(tiny, tmp_path):
    wider = save_tiny_model(tmp_path / "wider", vocab_size=300)
    (wider / "tokenizer.json").unlink()
    assert await refusal(tiny, speculate=wider) == (
        f"speculate '{wider}': its vocabulary has 300 tokens, and the model's 259"
    )
    other = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    pieces = tokenizer["model"]["vocab"]
    pieces["a"], pieces["b"] = pieces["b"], pieces["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "tokenizer's vocabulary is not the model's" in await refusal(tiny, speculate=other)
    assert "speculate './none': there is no model" in await refusal(tiny, speculate="./none")
    assert "num_nextn_predict_layers" in await refusal(tiny, speculate="mtp")
    embedding = {"hf_overrides": {"architectures": ["LlamaModel"]}}
    assert "speculate must be off" in await refusal(tiny, speculate="ngram", **embedding)
