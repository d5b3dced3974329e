"""Models with recurrent layers hit from snapshots of their state, without a bit of difference."""

import asyncio

import pytest

from engine import Engine, SamplingParams
from engine.protocol import messages as m
from engine.protocol.core_request import LogitsParams
from engine.protocol.stats import GroupStats
from tests.engine.test_ordering import DelayingDevice
from tests.replicas.conftest import SETTINGS
from tests.support.admission import Greedy
from tests.support.core import open_core, slow_steps
from tests.support.families import HYBRIDS, make_model, save
from tests.support.models import prompt

DOCUMENT = prompt(700)
DROPS_THINKING = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<turn>"
    "{% endfor %}{% if add_generation_prompt %}assistant: <think>{% endif %}"
)


def build(family, factory):
    return save(make_model(family, max_position_embeddings=4096).bfloat16(), factory.mktemp(family))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return build("qwen3_5_text", tmp_path_factory)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(f, marks=() if f == "qwen3_5_text" else pytest.mark.full) for f in HYBRIDS
    ],
)
def any_hybrid(request, tmp_path_factory):
    return build(request.param, tmp_path_factory)


async def test_from_each_tier_and_after_a_restart(any_hybrid, tmp_path):
    tokens, settings = DOCUMENT[:150], {"device_cache_tokens": 1024, "disk_cache_dir": tmp_path}
    async with open_core(any_hybrid, host_cache="64MiB", **settings) as core:
        cold = await core.generate(tokens, 40, cache_store=False)
        first, again = await core.generate(tokens, 40), await core.generate(tokens, 40)
        await core.settle()
        await core.generate(prompt(1020, seed=1), 1, cache_store=False)
        from_host = await core.generate(tokens, 40)
    async with open_core(any_hybrid, max_num_batched_tokens=7, **settings) as core:
        from_disk = await core.generate(tokens, 40)
        await core.settle()
    answers = [first, again, from_host, from_disk]
    assert answers == [cold] * 4
    assert [a.cached for a in answers] == [{}, *({t: 144} for t in ("device", "host", "disk"))]


@pytest.mark.parametrize("speculate", ["off", "ngram"])
async def test_a_reply_of_any_length_is_reused_to_within_33_tokens(hybrid, speculate):
    repeating = {"logits_params": LogitsParams(logit_bias={5: 6.0, 6: 5.0})}
    async with open_core(hybrid, speculate=speculate, device_cache_tokens=16384) as core:
        for length in (30, 43, 44, 45, 46, 61, 100):
            tokens = prompt(20, length)
            tokens += (await core.generate(tokens, length, **repeating)).tokens
            warm = await core.generate([*tokens, 1, 2, 3])
            assert warm == await core.generate([*tokens, 1, 2, 3], cache_salt="cold")
            assert len(tokens) - warm.cached.get("device", 0) <= 33
            assert warm.miss in (None, "new_suffix", "diverged")


async def test_a_branch_that_had_no_snapshot_says_so_and_leaves_one(hybrid):
    prompts = [DOCUMENT[:300] + prompt(60, seed) for seed in (1, 2, 3)]
    async with open_core(hybrid) as core:
        answers = [await core.generate(tokens) for tokens in prompts]
        assert answers == [
            await core.generate(p, cache_store=False, cache_salt="x") for p in prompts
        ]
    assert [answer.cached for answer in answers] == [{}, {}, {"device": 288}]
    assert [answer.miss for answer in answers] == ["never_seen", "no_snapshot", "diverged"]


async def test_stats_say_what_each_group_holds_and_what_a_missing_snapshot_cost(hybrid):
    async with open_core(hybrid) as core:
        for seed in (1, 2):
            await core.generate(DOCUMENT[:300] + prompt(60, seed))
        idle = (await core.settle()).cache_groups
        with slow_steps():
            core.submit(prompt(100, seed=3), 1000)
            await core.generate([1], 1)
            stats = (await core.ask(m.GetStats)).stats
    assert idle == {"full_attention": GroupStats(0), "recurrent_state": GroupStats(0, 288)}
    assert all(group.held_bytes > 0 for group in stats.cache_groups.values())


async def test_a_long_document_has_snapshots_at_intervals(tmp_path_factory):
    async with open_core(build("lfm2", tmp_path_factory)) as core:
        await core.generate(document := prompt(1500), 1)
        assert (await core.generate(document[:1300], 1)).cached == {"device": 1024}


async def test_a_damaged_snapshot_is_a_miss(hybrid, tmp_path):
    async with open_core(hybrid, disk_cache_dir=tmp_path) as core:
        await core.generate(DOCUMENT[:144], 1, branch_points=[0])
        await core.settle()
    before = set(tmp_path.glob("v2/segments/*"))
    async with open_core(hybrid, disk_cache_dir=tmp_path) as core:
        cold = await core.generate(DOCUMENT[:150], 4)
    for victim in set(tmp_path.glob("v2/segments/*")) - before:
        victim.write_bytes(victim.read_bytes()[::-1])
    async with open_core(hybrid, disk_cache_dir=tmp_path) as core:
        warm = await core.generate(DOCUMENT[:150], 4)
        await core.settle()
    assert (warm, warm.cached, warm.miss) == (cold, {}, "no_snapshot")


async def test_in_a_crowd_with_rejected_drafts_and_preemption(any_hybrid, monkeypatch):
    monkeypatch.setattr("engine.scheduler.scheduler.Admission", Greedy)
    monkeypatch.setattr(
        "engine.worker.spec_decode.draft_length.DraftLengthPolicy.allocate",
        lambda _, probs, rows, room: {s: len(p[:2]) for s, p in [*probs.items()][: room // 2] if p},
    )
    options = {"max_tokens": 90, "logits_params": LogitsParams(logit_bias={5: 6.0, 6: 5.0})}
    prompts = [DOCUMENT[:40] + prompt(9 * seed, seed) for seed in range(5)]
    async with open_core(any_hybrid, enforce_eager=True) as core:
        expected = [await core.generate(p, cache_store=False, **options) for p in prompts]
    settings = {"device_cache_tokens": 480, "speculate": "ngram", "max_num_batched_tokens": 32}
    async with open_core(any_hybrid, DelayingDevice(1), host_cache="8MiB", **settings) as core:
        assert await asyncio.gather(*(core.generate(p, **options) for p in prompts)) == expected
        stats = await core.settle()
    assert stats.preemptions > 0
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.usefixtures("cores_here")
async def test_chats_recompute_at_most_48_tokens_after_a_restart(hybrid, tmp_path):
    """The template drops earlier thinking, so a turn leaves the last where its reply began."""
    system = {"role": "system", "content": "You are careful, and say hi to all. " * 12}
    first = [system, {"role": "user", "content": "Tell me about the tides. " * 6}]
    reply = {"role": "assistant", "content": "<think>Hm.</think>They rise and fall."}
    settings = SETTINGS | {"disk_cache": "64MiB", "disk_cache_dir": tmp_path}
    settings |= {"chat_template": DROPS_THINKING, "device_cache_tokens": 16384}
    params = SamplingParams(max_tokens=20)
    async with Engine(hybrid, **settings) as engine:
        sent = (await engine.generate(first, params)).usage.prompt_tokens
    async with Engine(hybrid, **settings) as engine:
        turn = await engine.generate([*first, reply, {"role": "user", "content": "Why?"}], params)
        other = await engine.generate([system, {"role": "user", "content": "hi"}], params)
    assert 0 < sent - turn.usage.cached_tokens <= 48
    assert 0 <= other.usage.prompt_tokens - other.usage.cached_tokens - len("hi") <= 48
