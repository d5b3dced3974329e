"""Ranks as real processes."""

import ipaddress

import psutil
import pytest
import torch

from tests.distributed.layouts import CP, EP, HALVES, PP, SP, TP, split_core
from tests.replicas.calls import Stream, serve
from tests.support.families import make_model, save
from tests.support.models import expected_logprobs, logprob_error, prompt, smollm

DOCUMENT = prompt(100)


def ranks_among(processes):
    return [p for p in processes if "engine.core.ranks.main" in p.cmdline()]


@pytest.mark.full
@pytest.mark.parametrize("layout", [PP, EP, EP | PP], ids=str)
async def test_ranks_match_one_process_and_hit_from_disk_after_a_restart(tmp_path, layout):
    folder, answers = save(make_model("mixtral"), tmp_path / "model"), []
    for each in ({}, layout, layout):
        async with split_core(folder, each, disk_cache_dir=tmp_path / "pages") as core:
            answers.append(await core.generate(DOCUMENT))
            ranks = ranks_among(psutil.Process().children())
        assert len(ranks) == each.get("tp", 1) * each.get("pp", 1) - 1
        assert not any(rank.is_running() for rank in ranks)
    whole, cold, warm = answers
    assert (cold.tokens, cold.cached) == (whole.tokens, {})
    assert cold.logprobs == pytest.approx(whole.logprobs, abs=0.001)
    assert (warm, warm.cached) == (cold, {"disk": 96})


async def test_a_server_outlives_a_rank_and_leaves_no_process_behind(tiny, tmp_path):
    async with split_core(tiny, {}) as core:
        whole = await core.generate(DOCUMENT, 8)
    with serve(tiny, **TP, disk_cache="256MiB", disk_cache_dir=tmp_path) as server:
        cold = Stream(server, DOCUMENT, 300).finish()
        assert cold.logprobs[:8] == pytest.approx(whole.logprobs, abs=0.001)
        assert Stream(server, prompt(100, 1)).finish().cached == {}
        server.settle()
        for link in (link for each in server.processes for link in each.net_connections()):
            assert ipaddress.ip_address(link.laddr.ip).is_loopback

        _, *first_life = server.processes
        stream = Stream(server, DOCUMENT, 300)
        ranks_among(first_life)[0].kill()
        assert stream.finish().logprobs == cold.logprobs
        assert server.stats()["core_restarts"] == 1
        assert Stream(server, prompt(100, 1)).finish().cached == {"disk": 96}
        assert "Traceback" not in server.log

        frontend, *second_life = server.processes
        (rank,) = ranks_among(second_life)
        rank.suspend()  # even one that is stuck ends with its core
        frontend.suspend()
        rank.parent().kill()
        frontend.kill()
    assert psutil.wait_procs(first_life + second_life, timeout=15)[1] == []


@pytest.mark.full
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="the kernels are interpreted only without one"
)
@pytest.mark.parametrize("layout", [EP, CP, SP, HALVES], ids=str)
async def test_the_cuda_kernels_take_shards(tmp_path, layout):
    """Triton's interpreter cannot run on two threads of one process."""
    model, tokens = make_model("mixtral", num_hidden_layers=1), prompt(9)
    settings = {"kernels": "cuda", "enforce_eager": True}
    async with split_core(save(model, tmp_path), layout, **settings) as core:
        assert logprob_error(model, tokens, await core.generate(tokens, 2)) < 0.001


@pytest.mark.full
def test_a_real_models_three_kv_heads_go_over_two_ranks():
    with serve(smollm(), **TP) as server:
        reply = Stream(server, DOCUMENT).finish()
        assert "tp 2" in server.log
    expected = expected_logprobs(smollm(), DOCUMENT, reply.tokens).tolist()
    assert reply.logprobs == pytest.approx(expected, abs=0.001)
