"""Pages that move through NIXL. The real one runs in the full suite, over loopback."""

import os
import sys
import threading

import pytest

from engine.config import make_config
from engine.core.peers import open_nixl
from engine.errors import EngineError
from tests.replicas import calls
from tests.replicas.asking import ask, each, settle, until
from tests.replicas.fake_nixl import use_nixl
from tests.support.models import expected_logprobs, prompt
from tests.support.server import is_idle
from tiers.host.arena import Arena
from tiers.peer import wire
from tiers.peer.nixl_agent import NixlAgent

REAL = [pytest.param(kind, marks=pytest.mark.full) for kind in ("tcp", "self,sm,tcp")]


@pytest.fixture(params=["fake", *REAL])
async def engine(request, replicas, monkeypatch):
    use_nixl(request.param, monkeypatch)
    monkeypatch.setattr(wire, "receive", None)  # no page may cross a socket
    async with replicas(routing="round-robin", peer_transport="nixl") as engine:
        yield engine


async def twice(engine, seed=0):
    cold, again = [await ask(engine, prompt(300, seed)) for _ in range(2)]
    assert again == cold
    return again.cached, again.miss


async def test_pages_are_read_from_the_peers_memory_and_checked(engine, monkeypatch):
    assert await twice(engine) == ({"peer": 288}, None)
    first, second = each(await settle(engine), "peer")
    assert first["lent_pages"] == second["loaded_pages"] == 18

    lease = NixlAgent.lease
    monkeypatch.setattr(NixlAgent, "lease", lambda a, pages: lease(a, pages[:2] + pages[:1:-1]))
    assert await twice(engine, 1) == ({"peer": 32}, "damaged")
    assert (await settle(engine))["peer"]["damaged_pages"] == 1


async def test_an_overdue_read_is_a_miss_and_holds_its_slots_until_it_ends(engine, monkeypatch):
    may_end, is_done = threading.Event(), NixlAgent._is_done
    monkeypatch.setattr(NixlAgent, "_is_done", lambda *call: may_end.is_set() and is_done(*call))
    monkeypatch.setattr(wire, "DEADLINE", 0.3)
    monkeypatch.setattr(wire, "WAIT", 30)  # for the offer
    assert await twice(engine) == ({}, "unavailable")
    stats = await until(engine, lambda stats: not each(stats, "host")[0]["held_pages"])
    assert each(stats, "host")[1]["held_pages"] > 0
    may_end.set()
    assert (await settle(engine))["peer"]["loaded_pages"] == 0


@pytest.mark.parametrize(
    ("backend", "named", "used"), [("mp", True, False), ("ray", False, False), ("ray", True, True)]
)
async def test_by_default_nixl_opens_only_on_a_named_network(backend, named, used, monkeypatch):
    use_nixl("fake", monkeypatch)
    if not named:
        monkeypatch.delenv("UCX_NET_DEVICES")
    config = make_config(model="m", dp=2, distributed_executor_backend=backend)
    assert bool(await open_nixl(config, Arena(1, 4096))) == used


async def test_nixl_is_refused_by_name_if_it_is_missing(replicas, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(EngineError, match="peer_transport nixl needs NIXL"):
        async with replicas(peer_transport="nixl"):
            pass


@pytest.mark.full
@pytest.mark.parametrize("transports", ["tcp", "self,sm,tcp"])
def test_processes_recover_when_one_is_killed_while_its_pages_move(tiny, transports, monkeypatch):
    use_nixl(transports, monkeypatch)
    with calls.serve(tiny, peer_transport="nixl", **calls.SPLIT) as server:
        assert "pages move through NIXL" in server.log
        for core in calls.cores_under(os.getpid()):
            assert {link.laddr.ip for link in core.net_connections()} == {"127.0.0.1"}
        reply = calls.interrupt_a_prefill(server, lambda core: core)
        calls.until(lambda: is_idle(server.stats()))
    expected = expected_logprobs(tiny, reply["prompt"], reply["tokens"]).tolist()
    assert reply["logprobs"] == pytest.approx(expected, abs=0.001)
