"""However ranks divide the work, every tier hits, and a rank's death loses no request."""

import asyncio

import pytest

from tests.distributed.layouts import CP, DP, HALVES, SP, SPARE, split_core
from tests.distributed.test_processes import ranks_among
from tests.replicas.calls import Stream, serve
from tests.support.families import make_model, save
from tests.support.models import logprob_error, prompt

DOCUMENTS = prompt(100), prompt(100, 1)
full = pytest.mark.full


@pytest.mark.parametrize(
    "layout", [CP, DP, *(pytest.param(each, marks=full) for each in (SP, HALVES, SPARE))], ids=str
)
@pytest.mark.usefixtures("ranks")
async def test_every_tier_hits_with_the_same_bits(tmp_path, layout):
    model = make_model("mixtral")
    folder = save(model, tmp_path / "model")
    disk = {"disk_cache_dir": tmp_path / "pages"}
    remote = {"remote_cache": (tmp_path / "remote").as_uri()}
    (tmp_path / "remote").mkdir()
    small = {"device_cache_tokens": 256 // layout.get("cp", 1), "host_cache": "8MiB"}

    async def ask(core, documents):
        answers = await asyncio.gather(*(core.generate(each, 4) for each in documents))
        await core.settle()
        return answers

    async with split_core(folder, layout, **small, **disk, **remote) as core:
        cold = await ask(core, DOCUMENTS)
        assert logprob_error(model, DOCUMENTS[0], cold[0]) < 0.001
        await ask(core, [prompt(250, seed) for seed in (2, 3)])  # which fill the devices
        hits = {"host": await ask(core, DOCUMENTS)}
    for tier, settings in {"disk": disk, "remote": remote}.items():
        async with split_core(folder, layout, **settings) as core:
            hits[tier] = (await ask(core, DOCUMENTS[::-1]))[::-1]  # so that each changes its rank
    for tier, answers in hits.items():
        assert (answers, [answer.cached for answer in answers]) == (cold, [{tier: 96}] * 2)


@full
@pytest.mark.parametrize("layout", [CP, DP, SP, HALVES, SPARE], ids=str)
async def test_a_server_outlives_a_rank(tmp_path, layout):
    folder = save(make_model("mixtral"), tmp_path / "model")
    async with split_core(folder, {}) as core:
        whole = await core.generate(DOCUMENTS[0], 8)
    with serve(folder, **layout, disk_cache="256MiB", disk_cache_dir=tmp_path / "pages") as server:
        cold = [Stream(server, each, 300).finish() for each in DOCUMENTS]
        assert cold[0].logprobs[:8] == pytest.approx(whole.logprobs, abs=0.001)
        assert Stream(server, prompt(100, 2)).finish().cached == {}
        server.settle()
        capacity = server.stats()["device"]["capacity_pages"]

        streams = [Stream(server, each, 300) for each in DOCUMENTS]
        ranks_among(server.processes)[0].kill()
        assert [each.finish().logprobs for each in streams] == [each.logprobs for each in cold]
        assert Stream(server, prompt(100, 2)).finish().cached == {"disk": 96}
        stats = server.stats()
        assert (stats["core_restarts"], stats["device"]["capacity_pages"]) == (1, capacity)
        assert "Traceback" not in server.log
