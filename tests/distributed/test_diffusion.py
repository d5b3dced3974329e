"""Tokens that attend both ways within a block, on ranks that split positions or cut batches."""

import asyncio

import pytest

from tests.distributed.layouts import CP, HALVES, SP, split_core
from tests.support.families import edit_config, make_model, save
from tests.support.models import prompt


@pytest.mark.full
@pytest.mark.usefixtures("ranks")
@pytest.mark.parametrize("layout", [CP, SP, HALVES], ids=str)
async def test_block_diffusion_is_as_on_one_device(tmp_path, layout):
    fields = {"model_type": "sdar_moe", "mask_token_id": 5, "block_size": 4}
    folder, answers = edit_config(save(make_model("qwen3_moe"), tmp_path), **fields), []
    for each in ({}, layout):
        async with split_core(folder, each) as core:
            assert core.ready.result().model.diffusion
            replies = (core.generate(prompt(n, n), temperature=0) for n in (3, 45, 70))
            answers.append(await asyncio.gather(*replies))
    for whole, split in zip(*answers, strict=True):
        assert split.tokens == whole.tokens
        assert split.logprobs == pytest.approx(whole.logprobs, abs=0.001)
