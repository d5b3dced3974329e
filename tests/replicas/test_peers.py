"""Pages that move between replicas: from one that has them, or from one that prefills."""

import asyncio

import pytest

from engine import Engine
from engine.protocol import messages as m
from tests.replicas.asking import ask, each, settle, until
from tests.replicas.conftest import SETTINGS
from tests.support.families import make_model, save
from tests.support.models import prompt
from tiers.peer import wire as peer_wire
from tiers.peer.server import PeerServer
from tiers.peer.wire import send

SPLIT = {"prefill_replicas": 1, "max_num_batched_tokens": 64, "max_num_seqs": 16}


def flip_a_bit(link, buffers):
    """The first buffer is the offer, and the others are pages."""
    send(link, [*buffers[:3], bytes([buffers[3][0] ^ 1]), buffers[3][1:], *buffers[4:]])


def swap_pages(link, buffers):
    send(link, buffers[:3] + buffers[:2:-1])


def stop_short(link, buffers):
    send(link, [buffers[0], buffers[1][:99]])


def garble_the_offer(link, buffers):
    send(link, [buffers[0][:4], bytes(len(buffers[0]) - 4)])


def stall(link, buffers):
    stop_short(link, buffers)
    link.recv(1)


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
async def test_a_prefix_comes_from_any_tier_of_the_replica_that_has_it(
    replicas, cores, tier, tmp_path, monkeypatch
):
    folders = iter(tmp_path / name for name in "ab")  # as on two machines
    monkeypatch.setattr("engine.core.disk_setup.disk_cache_folder", lambda _: next(folders))
    settings = {} if tier == "device" else {f"{tier}_cache": "16MiB", "device_cache_tokens": 320}
    async with replicas(routing="round-robin", **settings) as engine:
        cold = await ask(engine, prompt(300))
        for seed in (1, 2):
            await ask(engine, prompt(300, seed))
        await settle(engine)
        warm = await ask(engine, prompt(300))
        assert (warm, warm.cached, warm.miss) == (cold, {"peer": 288}, None)
        first, second = each(await settle(engine), "peer")
        assert first["lent_pages"] == second["loaded_pages"] == 18


async def test_peer_fetch_can_be_turned_off(replicas):
    async with replicas(routing="round-robin", disable_peer_fetch=True) as engine:
        assert [(await ask(engine, prompt(100))).cached for _ in range(2)] == [{}, {}]


@pytest.mark.parametrize(
    ("fault", "reused", "miss"),
    [
        (flip_a_bit, {"peer": 32}, "damaged"),
        (swap_pages, {"peer": 32}, "damaged"),
        (stop_short, {}, "unavailable"),
        (garble_the_offer, {}, "unavailable"),
        (stall, {}, "unavailable"),
    ],
)
async def test_a_bad_transfer_is_a_miss(replicas, monkeypatch, fault, reused, miss):
    monkeypatch.setattr(peer_wire, "send", fault)
    monkeypatch.setattr(peer_wire, "DEADLINE", 0.3 if fault is stall else 30)
    async with replicas(routing="round-robin") as engine:
        cold, again = [await ask(engine, prompt(100)) for _ in range(2)]
        assert (again, again.cached, again.miss) == (cold, reused, miss)
        peer = (await settle(engine))["peer"]
        assert peer["damaged_pages"] + peer["faults"] == 1


async def test_a_peer_that_never_answers_is_a_miss(replicas, monkeypatch):
    monkeypatch.setattr(PeerServer, "_send", lambda *_, **__: asyncio.sleep(99))
    monkeypatch.setattr(peer_wire, "WAIT", 0.05)
    monkeypatch.setattr(peer_wire, "DEADLINE", 0.2)
    async with replicas(routing="round-robin") as engine:
        cold, again = [await ask(engine, prompt(100)) for _ in range(2)]
        assert (again, again.miss) == (cold, "unavailable")


async def test_a_prompt_is_computed_by_the_prefill_replica_unless_decode_mostly_holds_it(replicas):
    async with replicas() as engine:
        expected = await ask(engine, prompt(500), 13, presence_penalty=1)
    async with replicas(**SPLIT) as engine:
        first = await ask(engine, prompt(500), 13, presence_penalty=1)
        assert (first, first.cached, first.miss) == (expected, {}, "never_seen")
        stats = await settle(engine)
        assert each(stats, "computed_tokens") == [4 + 12, 500]
        assert (stats["prompt_tokens"], stats["generated_tokens"]) == (500, 13)

        second = await ask(engine, prompt(500) + first.tokens + prompt(40, 1), 1)
        assert second.cached == {"device": 512}
        assert each(await settle(engine), "computed_tokens") == [16 + 41, 500]

        # The prefill replica fetches the page of the reply that only the other has.
        third = await ask(engine, prompt(500) + first.tokens[:12] + prompt(511, 2), 1)
        assert third.cached == {"device": 512}
        await ask(engine, prompt(100, 3), 1, cache_store=False)
        assert each(await settle(engine), "computed_tokens") == [57 + 511 + 100, 500]


async def test_the_prefill_replica_starts_from_what_the_decode_replica_has(replicas):
    async with replicas(**SPLIT) as engine:
        reply = await ask(engine, prompt(10), 71)
        assert (await ask(engine, prompt(10) + reply.tokens + prompt(200, 1))).cached == {
            "device": 80
        }
        assert each(await settle(engine), "computed_tokens")[1] == 281 - 80


async def test_pages_stream_as_chunks_end_and_a_dead_prefill_replica_means_recomputing(
    replicas, cores
):
    async with replicas(**SPLIT | {"max_num_batched_tokens": 16}) as engine:
        expected = await ask(engine, prompt(1000), cache_store=False)
        asking = asyncio.create_task(ask(engine, prompt(1000)))
        stats = await until(engine, lambda stats: stats["peer"]["loaded_pages"])
        cores[1].kill()
        assert each(stats, "computed_tokens")[1] < 1000
        answer = await asking
        assert (answer, answer.cached) == (expected, {})
        assert 1005 + 16 < each(await settle(engine), "computed_tokens")[0] < 2010


async def test_a_request_that_waits_for_its_prefill_can_be_aborted_cleared_or_stopped(
    replicas, cores
):
    async def parked(seed):
        asking = asyncio.create_task(ask(engine, prompt(100, seed)))
        await until(engine, lambda stats: stats["peer"]["waiting_requests"])
        return asking

    async with replicas(**SPLIT) as engine:
        cores[1].before = lambda message: None if isinstance(message, m.Submit) else message
        (await parked(0)).cancel()
        await settle(engine)
        asking = await parked(1)
        await engine.clear_cache()
        assert len((await asking).tokens) == 6
        asking = await parked(2)
    await asyncio.gather(asking, return_exceptions=True)


async def test_many_at_once_under_pressure_get_the_same_answers(replicas):
    prompts = [prompt(40 + 23 * n, n % 5) for n in range(20)]
    async with replicas(disable_peer_fetch=True) as engine:
        expected = await asyncio.gather(*(ask(engine, tokens, 40) for tokens in prompts))
    async with replicas(dp=4, device_cache_tokens=640, host_cache="256KiB", **SPLIT) as engine:
        assert await asyncio.gather(*(ask(engine, tokens, 40) for tokens in prompts)) == expected
        assert (await settle(engine))["peer"]["loaded_pages"] > 0


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_text", {"routing": "round-robin"}),
        pytest.param("qwen3_5_text", SPLIT, marks=pytest.mark.full),
        pytest.param("gemma3_text", {"routing": "round-robin"}, marks=pytest.mark.full),
        pytest.param("gemma3_text", SPLIT, marks=pytest.mark.full),
    ],
)
async def test_snapshots_and_windows_come_from_a_peer(cores, family, settings, tmp_path):
    async with Engine(save(make_model(family), tmp_path), dp=2, **SETTINGS | settings) as engine:
        cold = await ask(engine, prompt(200))
        if "routing" in settings:
            warm = await ask(engine, prompt(200))
            assert (warm, warm.cached) == (cold, {"peer": 192})
        stats = await settle(engine)
    assert stats["computed_tokens"] < 200 + 32
