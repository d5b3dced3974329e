"""Real Ray clusters. Ray probes the network as it starts, so each runs with only loopback."""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.replicas.on_ray import kill
from tests.support.models import expected_logprobs
from tests.support.network import isolated

needs_nixl = pytest.mark.skipif(
    not importlib.util.find_spec("nixl"), reason="NIXL is not installed"
)


@pytest.fixture
def run_scenario(tiny):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    prefix = isolated()

    def run(scenario):
        with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's sockets need a short path
            command = [sys.executable, "-m", "tests.replicas.on_ray", scenario, str(tiny), home]
            env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            script = psutil.Popen([*prefix, *command], env=env)
            try:
                assert script.wait(400) == 0
            finally:
                if script.is_running():
                    kill([*script.children(recursive=True), script])
            return json.loads(Path(home, "result.json").read_text())

    return run


@pytest.mark.parametrize(
    "scenario",
    [
        "smoke",
        pytest.param("two_nodes", marks=pytest.mark.full),
        pytest.param("shared_group", marks=pytest.mark.full),
        pytest.param("ranks_on_two_nodes", marks=pytest.mark.full),
        pytest.param("stages_fetch_from_peers", marks=pytest.mark.full),
        pytest.param("ranks_prefill", marks=pytest.mark.full),
        pytest.param("ranks_prefill_through_nixl", marks=[pytest.mark.full, needs_nixl]),
    ],
)
def test_a_server_on_ray_matches_transformers(tiny, run_scenario, scenario):
    reply = run_scenario(scenario)
    expected = expected_logprobs(tiny, reply["prompt"], reply["tokens"]).tolist()
    assert reply["logprobs"] == pytest.approx(expected, abs=0.001)


@pytest.mark.full
def test_what_cannot_be_done_is_refused_with_its_cause(run_scenario):
    no_cluster, too_many, misfit, one_more = run_scenario("refusals")
    assert "no Ray cluster (127.0.0.1:6379: " in no_cluster
    assert "no room for dp 3: 3 x 1 CPU (1 of 1 free)" in too_many
    assert "another page_size: 16" in misfit
    assert "no room for replica 1" in one_more


@pytest.mark.full
def test_a_shared_replica_ends_when_its_last_frontend_has_died(run_scenario):
    assert run_scenario("abandoned") == [1, 0]


@pytest.mark.full
def test_a_further_rank_runs_in_its_replicas_placement_group(run_scenario):
    assert "max_model_len 5000" in run_scenario("further_rank")


@pytest.mark.full
def test_a_frontend_that_lost_touch_gets_a_core_that_has_missed_no_command(run_scenario):
    first, second = run_scenario("reattached")
    assert first != second


@pytest.mark.full
def test_ranks_fill_one_machine_before_the_next(monkeypatch):
    ray = pytest.importorskip("ray")
    from engine.core.ray.placements import bundles_by_machine

    table = {"bundles_to_node_id": dict(enumerate("baab"))}
    monkeypatch.setattr(ray.util, "placement_group_table", lambda _: table)
    assert bundles_by_machine(None) == [0, 3, 1, 2]
