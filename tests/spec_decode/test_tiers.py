"""A drafter's pages go through the tiers, and the model's hits never depend on them."""

import asyncio

import pytest

from engine.protocol import messages as m
from engine.worker.spec_decode import network_proposer
from engine.worker.spec_decode.draft_cache import DraftCache
from tests.spec_decode.heads import Eagle
from tests.support.core import open_core
from tests.support.models import prompt

pytestmark = pytest.mark.usefixtures("eager")

SETTINGS = {"dtype": "float32", "max_num_seqs": 1}


@pytest.fixture
def eagle(deep):
    return Eagle(deep.model, [1, 2, 6])


async def test_a_draft_model_computes_no_hit_from_the_host_or_after_a_restart(tiny, tmp_path, read):
    settings = SETTINGS | {"speculate": tiny, "disk_cache_dir": tmp_path, "host_cache": "16MiB"}
    async with open_core(tiny, device_cache_tokens=160, **settings) as core:
        cold = await core.generate(prompt(100), 20)
        await core.generate(prompt(130, 1), 20)
        await core.settle()
        read.clear()
        assert "host" in (await core.generate(prompt(100), 20)).cached
        assert max(read) < 16
    read.clear()
    async with open_core(tiny, **settings) as core:
        warm = await core.generate(prompt(100), 20)
        stats = await core.settle()
    assert (warm, warm.cached) == (cold, {"disk": 96})
    assert max(read) < 16
    assert stats.accepted_tokens == stats.drafted_tokens > 10


@pytest.mark.full
async def test_a_quantized_draft_model_has_pages_of_its_own(tiny, tmp_path, read):
    settings, answers = SETTINGS | {"speculate": tiny, "disk_cache_dir": tmp_path}, []
    for quantization in (None, "int8"):
        read.clear()
        async with open_core(tiny, speculate_quantization=quantization, **settings) as core:
            answers.append(await core.generate(prompt(50), 30, temperature=0))
            assert (await core.settle()).accepted_tokens > 10
        assert max(read) > 50
    assert (answers[1], answers[1].cached) == (answers[0], {"disk": 48})


async def test_a_head_sees_what_it_has_stored_and_the_model_hits_without_that(
    deep, eagle, tmp_path, drafted
):
    plain = SETTINGS | {"disk_cache_dir": tmp_path / "pages"}
    settings = plain | {"speculate": eagle.save(tmp_path / "head")}
    async with open_core(deep.folder, **settings) as core:
        await core.generate(prompt(20), 1)
    async with open_core(deep.folder, **plain) as core:
        await core.generate(prompt(50), 1)
    for length, hit in ((90, 48), (90, 80)):  # the head never computed its second and third page
        drafted.clear()
        async with open_core(deep.folder, **settings) as core:
            assert (await core.generate(prompt(length), 6)).cached == {"disk": hit}
        assert drafted
        for tokens, drafts in drafted:
            eagle.check(tokens, drafts, unseen=range(16, 48))


@pytest.mark.full
@pytest.mark.parametrize("erasure", ["clear", "cache_store"])
async def test_what_is_erased_or_not_to_be_stored_is_in_no_tier(tiny, tmp_path, read, erasure):
    settings = SETTINGS | {"speculate": tiny, "disk_cache_dir": tmp_path, "host_cache": "16MiB"}
    async with open_core(tiny, **settings) as core:
        await core.generate(prompt(50), 20, cache_store=erasure == "clear")
        if erasure == "clear":
            assert not (await core.ask(m.ClearCache)).failed
        assert (await core.settle()).disk.cached_pages == 0
        read.clear()
        await core.generate(prompt(50), 20, cache_store=False)
        assert max(read) > 50
    async with open_core(tiny, disk_cache_dir=tmp_path) as core:
        assert (await core.settle()).disk.cached_pages == 0


@pytest.fixture
def caches(monkeypatch):
    made, start = [], DraftCache.__init__
    monkeypatch.setattr(DraftCache, "__init__", lambda *a: made.append(a[0]) or start(*a))
    return made


@pytest.mark.full
@pytest.mark.parametrize("kind", ["head", "model"])
async def test_pages_that_never_come_hold_up_no_reply(
    deep, eagle, tmp_path, monkeypatch, caches, kind
):
    speculate = eagle.save(tmp_path) if kind == "head" else deep.folder
    settings = SETTINGS | {"speculate": speculate, "max_num_batched_tokens": 8}
    async with open_core(deep.folder, **settings) as core:
        cold, (cache,) = await core.generate(prompt(40), 50), caches
        arrived, load = asyncio.Event(), cache.load

        async def late(*args):
            await arrived.wait()
            return await load(*args)

        monkeypatch.setattr(cache, "load", late)
        monkeypatch.setattr(network_proposer, "MAX_PAGE_WAIT", 0.001)
        warm = await core.generate(prompt(40), 50)
        assert (warm, warm.cached) == (cold, {"device": 32})
        arrived.set()
        await core.command(m.Sleep())
        assert cache.pool.stats().held_pages == 0


@pytest.mark.full
@pytest.mark.parametrize("kind", ["head", "model"])
async def test_under_pressure_no_reply_changes_and_no_page_stays_held(
    deep, eagle, tmp_path, caches, kind
):
    prompts = [prompt(20 + 9 * (n % 5)) + prompt(n, seed=n) for n in range(12)]

    async def work(core):
        for index in range(3):
            core.inbox.send(m.Abort(core.submit(prompts[index], 40)))
        return await asyncio.gather(*(core.generate(p, 1 + 3 * n) for n, p in enumerate(prompts)))

    settings = {"dtype": "float32", "max_num_seqs": 6, "max_num_batched_tokens": 24}
    async with open_core(deep.folder, **settings) as core:
        expected = await work(core)
    settings |= {"speculate": eagle.save(tmp_path / "head") if kind == "head" else deep.folder}
    settings |= {"device_cache_tokens": 176, "disk_cache_dir": tmp_path, "host_cache": "512KiB"}
    async with open_core(deep.folder, **settings) as core:
        for _ in range(2):
            assert await work(core) == expected
        assert (await core.settle()).drafted_tokens > 50
        await core.command(m.Sleep())
        assert caches[0].pool.stats().held_pages == 0


@pytest.mark.full
async def test_another_server_finds_a_heads_pages_in_a_remote_store(deep, eagle, tmp_path, drafted):
    (store := tmp_path / "store").mkdir()
    settings = SETTINGS | {"speculate": eagle.save(tmp_path / "head")}
    for cached in ({}, {"remote": 64}):
        drafted.clear()
        async with open_core(deep.folder, remote_cache=store.as_uri(), **settings) as core:
            assert (await core.generate(prompt(70), 6)).cached == cached
    assert drafted
    for tokens, drafts in drafted:
        eagle.check(tokens, drafts)
