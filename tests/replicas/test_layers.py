"""Pages that leave a prefill replica layer by layer, while their step is still running."""

import asyncio
import threading

import pytest

from engine import Engine
from engine.worker.departing_pages import DepartingPages
from engine.worker.devices.device import Device
from tests.distributed.conftest import ranks  # noqa: F401
from tests.replicas.asking import ask, each, settle
from tests.replicas.conftest import SETTINGS
from tests.replicas.fake_nixl import use_nixl
from tests.support.families import make_model, save
from tests.support.models import prompt
from tiers.peer.client import PeerClient

SPLIT = {"prefill_replicas": 1, "max_num_batched_tokens": 128, "enforce_eager": False}
SPLIT["max_num_seqs"] = 2
full = pytest.mark.full


class Lockstep:
    """A step goes on only once the layers that it has reported have reached the other replica."""

    def __init__(self, monkeypatch):
        self.on_arrival = lambda client, incomplete: asyncio.sleep(0)
        self._arrived, self._changed, self._is_free = {}, threading.Condition(), False
        report, add_layers = DepartingPages._report, PeerClient._add_layers
        get = PeerClient.get

        def held_report(pages, step, offset):
            report(pages, step, offset)
            key = next(iter(step.departure.pages))
            with self._changed:
                assert self._changed.wait_for(
                    lambda: self._is_free or self._arrived.get(key, 0) >= offset, 30
                )

        async def noted_layers(client, link, offer, incomplete):
            await add_layers(client, link, offer, incomplete)
            await self.on_arrival(client, incomplete)

        async def noted_get(client, replica, pages, wait, incomplete):
            with self._changed:
                self._arrived[pages[0].key] = incomplete.end
                self._changed.notify_all()
            return await get(client, replica, pages, wait, incomplete)

        monkeypatch.setattr(Device, "min_copy_bytes", 1)
        monkeypatch.setattr(DepartingPages, "_report", held_report)
        monkeypatch.setattr(PeerClient, "_add_layers", noted_layers)
        monkeypatch.setattr(PeerClient, "get", noted_get)

    def free(self):
        with self._changed:
            self._is_free = True
            self._changed.notify_all()


@pytest.fixture
def lockstep(monkeypatch):
    yield (lockstep := Lockstep(monkeypatch))
    lockstep.free()


@pytest.mark.parametrize("nixl", [None, pytest.param("tcp", marks=full)])
async def test_layers_move_during_their_step_and_count_only_after_it(
    replicas, cores, lockstep, nixl, monkeypatch
):
    async def look(client, incomplete):
        loaded.append(client._stats.loaded_pages)

    async def flip_a_bit(client, incomplete):
        client._host.arena.view(incomplete.slots[2])[0] ^= 1
        lockstep.free()
        lockstep.on_arrival = look

    if nixl:
        use_nixl(nixl, monkeypatch)
    async with replicas(**SPLIT, peer_transport="nixl" if nixl else "socket") as engine:
        expected = [await ask(engine, prompt(260, seed), cache_store=False) for seed in (0, 1)]
        before, loaded, lockstep.on_arrival = await settle(engine), [], look
        assert await ask(engine, prompt(260)) == expected[0]
        stats = await settle(engine)
        assert set(loaded) == {0, 8}  # none of the pages of the step that was running
        assert stats["peer"]["layered_pages"] == stats["peer"]["loaded_pages"] == 16
        assert each(stats, "computed_tokens")[0] - before["computed_tokens"] == 4 + 5

        lockstep.on_arrival = flip_a_bit
        assert await ask(engine, prompt(260, 1)) == expected[1]
        peer = (await settle(engine))["peer"]
        assert (peer["loaded_pages"], peer["damaged_pages"]) == (16 + 2, 1)


@pytest.mark.parametrize(
    "event", ["death", pytest.param("abort", marks=full), pytest.param("clear", marks=full)]
)
async def test_layers_of_a_step_that_is_cut_short_are_dropped(replicas, cores, lockstep, event):
    async def interrupt(client, incomplete):
        lockstep.on_arrival = lambda *_: asyncio.sleep(0)
        if event == "death":
            cores[1].kill()
            await asyncio.wait([cores[1]._running])
        elif event == "abort":
            asking.cancel()
        arrived.set()

    async with replicas(**SPLIT) as engine:
        expected = await ask(engine, prompt(260), cache_store=False)
        arrived, lockstep.on_arrival = asyncio.Event(), interrupt
        asking = asyncio.create_task(ask(engine, prompt(260)))
        await arrived.wait()
        lockstep.free()
        if event == "clear":
            await engine.clear_cache()
        assert event == "abort" or await asking == expected
        stats = await settle(engine)  # so nothing is held
        assert event != "death" or stats["peer"]["loaded_pages"] == 0
        assert await ask(engine, prompt(260)) == expected


@full
@pytest.mark.parametrize(
    "family", ["mixtral", "deepseek_v3", "deepseek_v32", "gpt_oss", "gemma4_text", "qwen3_5_text"]
)
async def test_no_family_writes_to_a_layer_that_has_left(cores, lockstep, family, tmp_path):
    more = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    model = save(make_model(family, **more if family == "qwen3_5_text" else {}), tmp_path)
    settings = SETTINGS | SPLIT | {"max_num_batched_tokens": 256}
    async with Engine(model, dp=2, **settings) as engine:
        expected = await ask(engine, prompt(130), cache_store=False)
        assert await ask(engine, prompt(130)) == expected
        peer = (await settle(engine))["peer"]
    assert (peer["layered_pages"] > 0, peer["damaged_pages"]) == (True, 0)


@full
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}])
@pytest.mark.usefixtures("ranks")
async def test_each_rank_sends_its_own_layers(cores, lockstep, layout, tmp_path):
    model = save(make_model("llama", num_hidden_layers=4, max_position_embeddings=512), tmp_path)
    async with Engine(model, dp=2, **SETTINGS | SPLIT | layout) as engine:
        expected = await ask(engine, prompt(260), cache_store=False)
        assert await ask(engine, prompt(260)) == expected
        peer = (await settle(engine))["peer"]
    assert (peer["loaded_pages"], peer["layered_pages"], peer["damaged_pages"]) == (16, 16, 0)
