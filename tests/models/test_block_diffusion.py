"""SDAR's way of decoding, against a plain loop with no cache."""

import asyncio

import openai
import pytest
import torch

from engine import EngineError
from engine.protocol.core_request import LogitsParams
from tests.support.core import open_core
from tests.support.families import edit_config, make_model, save
from tests.support.http import client, serve_here
from tests.support.models import prompt

MASK = 200
EXACT = {"dtype": "float32"}
STRATEGIES = "low_confidence_dynamic", "low_confidence_static", "sequential"


def save_sdar(folder, family="qwen3"):
    model = make_model(family, use_sliding_window=False, sliding_window=None, layer_types=None)
    code = {"AutoModelForCausalLM": "modeling_sdar.SDARForCausalLM"}
    kind = family.replace("qwen3", "sdar")
    edit_config(save(model, folder), model_type=kind, auto_map=code, mask_token_id=MASK)
    return model, folder


@pytest.fixture(scope="module")
def sdar(tmp_path_factory):
    return save_sdar(tmp_path_factory.mktemp("sdar"))


def plain_loop(model, tokens, count, length=4, steps=4, threshold=0.85, strategy=STRATEGIES[0]):
    """The greedy reply, its logprobs, and how many passes it took."""
    tokens, first, logprobs, passes = list(tokens), len(tokens), {}, 0
    while len(tokens) < first + count:
        masked = list(range(len(tokens), (len(tokens) // length + 1) * length))
        tokens += [MASK] * len(masked)
        blocks = torch.arange(len(tokens)) // length
        hidden = torch.where(blocks[:, None] >= blocks, 0, -torch.inf)[None, None]
        for step in range(steps):
            if not masked:
                break
            with torch.no_grad():
                logits = model(torch.tensor([tokens]), attention_mask=hidden).logits[0]
            scores, best = logits.log_softmax(-1).max(-1)
            quota = length // steps + (step < length % steps)
            surest = sorted(masked, key=lambda at: -scores[at])
            sure = [at for at in masked if scores[at].exp() > threshold]
            if strategy == "sequential":
                chosen = masked[:quota]
            elif strategy == "low_confidence_dynamic" and len(sure) >= quota:
                chosen = sure
            else:
                chosen = surest[:quota]
            for at in chosen:
                tokens[at], logprobs[at] = int(best[at]), float(scores[at])
                masked.remove(at)
            passes += 1
    reply = range(first, first + count)
    return [tokens[at] for at in reply], [logprobs[at] for at in reply], passes


def check(answer, expected):
    assert answer.tokens == expected[0]
    assert answer.logprobs == pytest.approx(expected[1], abs=0.001)


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_a_reply_is_that_of_a_plain_loop_in_as_many_steps(sdar, strategy):
    model, folder = sdar
    loop = {"length": 8, "steps": 5, "threshold": 0.06, "strategy": strategy}
    flags = "block_length", "denoising_steps", "confidence_threshold", "unmasking_strategy"
    settings = {f"dllm_{flag}": value for flag, value in zip(flags, loop.values(), strict=True)}
    expected = plain_loop(model, prompt(21), 26, **loop)
    async with open_core(folder, **settings, **EXACT) as core:
        check(await core.generate(prompt(21), 26, temperature=0), expected)
        stats = await core.settle()
    assert (stats.steps, stats.generated_tokens) == (expected[2], 26)
    fixed_schedule = plain_loop(model, prompt(21), 26, **loop | {"threshold": 1})[2]
    assert (expected[2] < fixed_schedule) == (strategy == "low_confidence_dynamic")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        pytest.param("qwen3", {"dllm_block_length": 1}, marks=pytest.mark.full),
        pytest.param("qwen3", {"kernels": "reference"}, marks=pytest.mark.full),
        pytest.param("qwen3", {"kernels": "cuda"}, marks=pytest.mark.full),
        pytest.param("qwen3", {"tp": 2}, marks=pytest.mark.full),
        pytest.param("qwen3", {"pp": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
async def test_other_families_kernels_and_splits(tmp_path, family, settings):
    model, folder = save_sdar(tmp_path, family)
    length = settings.get("dllm_block_length", 4)
    async with open_core(folder, **settings, **EXACT) as core:
        answer = await core.generate(prompt(18), 9, temperature=0)
    check(answer, plain_loop(model, prompt(18), 9, length, length))


async def test_batches_chunks_and_preemption_change_no_bit(sdar):
    sampling = {"temperature": 0.8, "top_k": 20, "top_p": 0.9}
    requests = [(prompt(size, size), {"seed": size} | sampling) for size in (1, 16, 23, 32, 45)]
    async with open_core(sdar[1]) as core:
        alone = [await core.generate(tokens, 60, **options) for tokens, options in requests]
        assert await core.generate(prompt(1, 1), 60, **sampling, seed=2) != alone[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.scheduler.admission.Admission.headroom", lambda *_: 0)
        async with open_core(sdar[1], device_cache_tokens=176, max_num_batched_tokens=14) as core:
            together = [core.generate(tokens, 60, **options) for tokens, options in requests]
            assert await asyncio.gather(*together) == alone
            assert (await core.settle()).preemptions > 0


async def test_a_seeded_reply_does_not_depend_on_the_page_size(sdar):
    replies = []
    for size in (16, 32):
        async with open_core(sdar[1], page_size=size) as core:
            replies.append((await core.generate(prompt(9), 8, seed=1, temperature=1)).tokens)
    assert replies[0] == replies[1]


async def test_a_reply_and_its_prompt_hit_after_a_restart_at_one_block_length(sdar, tmp_path):
    async def ask(tokens, **settings):
        async with open_core(sdar[1], disk_cache_dir=tmp_path, **settings) as core:
            return await core.generate(tokens, 30, temperature=0)

    turn = prompt(34) + (await ask(prompt(34))).tokens + prompt(7, 1)
    async with open_core(sdar[1]) as core:
        cold = await core.generate(turn, 30, temperature=0)
    warm = await ask(turn)
    # The reply ends with a page, whose last block was never written without its masks.
    assert (warm, warm.cached) == (cold, {"disk": 48})
    assert (await ask(turn, dllm_block_length=8)).cached == {}


async def test_an_end_token_ends_a_reply_inside_a_block(sdar):
    async with open_core(sdar[1]) as core:
        top = LogitsParams(top_logprobs=2)
        whole = await core.generate(prompt(8), 12, temperature=0, logits_params=top)
        ended = await core.generate(prompt(8), 12, temperature=0, end_tokens=[whole.tokens[1]])
    assert ended.tokens == whole.tokens[: whole.tokens.index(whole.tokens[1]) + 1]
    assert ended.outputs[-1].finish_reason == "stop"
    entry = whole.outputs[0].tokens[0]
    assert len(entry.top) == 2 and entry.top[0] == (entry.token_id, entry.logprob)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dllm_block_length": 32}, "a page_size that is a multiple of its block of 32"),
        ({"dllm_denoising_steps": 5}, "dllm_denoising_steps of at most"),
        ({"speculate": "ngram"}, "speculate off"),
        ({"model_impl": "transformers"}, "native model"),
        ({"hf_overrides": {"mask_token_id": 10**6}}, "mask_token_id"),
        ({"hf_overrides": {"model_type": "qwen3"}, "dllm_block_length": 4}, "such as SDAR"),
    ],
)
async def test_what_cannot_work_is_refused_at_start(sdar, settings, cause):
    with pytest.raises(EngineError, match=cause):
        async with open_core(sdar[1], **settings):
            pass


def test_it_streams_and_stops_through_openais_client(sdar):
    with serve_here(sdar[1], max_model_len=202, speculate="auto") as server, client(server) as api:
        ask = {"model": "m", "prompt": "Hello", "seed": 1, "extra_body": {"ignore_eos": True}}
        whole = api.completions.create(**ask, max_tokens=500)
        assert whole.usage.total_tokens == 200
        text = whole.choices[0].text
        stop = next(text[at : at + 2] for at in range(9, 99) if text[at : at + 2].isascii())
        stream = api.completions.create(**ask, max_tokens=500, stop=stop, stream=True)
        assert "".join(part.choices[0].text for part in stream) == text.split(stop)[0]
        with pytest.raises(openai.BadRequestError, match="frequency_penalty cannot be used"):
            api.completions.create(**ask, frequency_penalty=1)
        chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        with pytest.raises(openai.BadRequestError, match="structured_outputs cannot be used"):
            api.chat.completions.create(**chat, response_format={"type": "json_object"})
