"""EAGLE-3 heads, whose drafts must be those of the plain loop in `heads.py`."""

import asyncio
import shutil

import pytest
import torch

from tests.spec_decode.heads import Eagle
from tests.spec_decode.test_draft_model import refusal
from tests.support.core import open_core
from tests.support.families import edit_config, edit_tensors, make_model, save
from tests.support.models import VOCABULARY, prompt

pytestmark = pytest.mark.usefixtures("eager")

full = pytest.mark.full
SETTINGS = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 2}
NORMS = dict.fromkeys(["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"], True)


async def check_drafts(folder, eagle, head, drafted):
    async def work(core):
        return await asyncio.gather(core.generate(prompt(50), 7), core.generate(prompt(7, 1), 6))

    async with open_core(folder, **SETTINGS) as core:
        expected = await work(core)
    async with open_core(folder, speculate=head, **SETTINGS) as core:
        assert await work(core) == expected
    assert max(len(drafts) for _, drafts in drafted) >= 3
    for tokens, drafts in drafted:
        eagle.check(tokens, drafts)


@pytest.mark.parametrize(
    ("layout", "layers", "options"),
    [
        ("safeailab", [2, 3, 4], {}),  # the layers that a config implies, of a model with 7
        ("speculators", [0, 3, 7], NORMS | {"embedding": True}),
        pytest.param("specforge", [1, 2, 6], {"embedding": True}, marks=full),
    ],
)
async def test_its_drafts_are_the_heads(deep, tmp_path, drafted, layout, layers, options):
    eagle = Eagle(deep.model, layers, **options)
    await check_drafts(deep.folder, eagle, eagle.save(tmp_path, layout), drafted)


@full
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "gemma4_text", "qwen3_5_text"])
async def test_it_reads_the_layers_of_other_families(tmp_path, drafted, family):
    eagle = Eagle(model := make_model(family), [1, 1, len(model.model.layers)])
    folder, head = save(model, tmp_path / "model"), eagle.save(tmp_path / "head")
    await check_drafts(folder, eagle, head, drafted)


async def test_a_trained_head_has_its_drafts_accepted_even_when_quantized(deep, tmp_path):
    async with open_core(deep.folder, **SETTINGS) as core:
        expected = await core.generate(prompt(8), 40, temperature=0)
    eagle = Eagle(deep.model, [2, 3, 4], VOCABULARY).learn(prompt(8) + expected.tokens, 25)
    settings = SETTINGS | {"speculate": eagle.save(tmp_path), "speculate_quantization": "int8"}
    async with open_core(deep.folder, **settings) as core:
        assert await core.generate(prompt(8), 40, temperature=0) == expected
        assert (await core.settle()).accepted_tokens > 20


async def test_a_head_that_cannot_serve_is_refused_by_name(deep, tmp_path):
    saved = Eagle(deep.model, [1, 2, 3]).save(tmp_path / "saved", "speculators")

    async def refused(tensors=None, **fields):
        head = shutil.copytree(saved, tmp_path / "head", dirs_exist_ok=True)
        edit_config(head, **fields)
        edit_tensors(head, tensors or {})
        return await refusal(deep.folder, speculate=head)

    assert "'dflash' is not eagle3" in await refused(speculators_model_type="dflash")
    assert "hidden_size of 128, and this has 64" in await refused(target_hidden_size=128)
    assert "the model has 7" in await refused(eagle_aux_hidden_state_layer_ids=[1, 2, 8])
    assert "draft_vocab_size" in await refused(draft_vocab_size="many")
    assert "d2t leads to tokens" in await refused({"d2t": torch.full([200], 60)})
    assert "tensor 'mask_hidden'" in await refused({"mask_hidden": torch.ones(64)})
    (saved / "model.safetensors").rename(saved / "pytorch_model.bin")
    (saved / "pytorch_model.bin").write_bytes(b"cut short")
    assert "no readable pytorch_model.bin" in await refusal(deep.folder, speculate=saved)
