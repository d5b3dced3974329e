"""What `test_ray.py` runs in a network namespace that has only loopback.

Its arguments are a scenario's name, a model, and a folder for the cluster's files.
"""

import asyncio
import contextlib
import ctypes
import functools
import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil

from tests.replicas.calls import (
    LONG,
    SPLIT,
    Stream,
    cores_under,
    generated,
    interrupt_a_prefill,
    post,
    prompt,
    refusal,
    serve,
    states,
    until,
)

ADDRESS = "127.0.0.1:6379"
RAY = {"distributed_executor_backend": "ray", "routing": "round-robin"}
RANK = "engine.core.ranks.main"
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


@functools.cache
def cluster():
    from ray.cluster_utils import Cluster  # Ray reads the variables of `main` as it is imported

    return Cluster(shutdown_at_exit=False)


def start_node(cpus, head=False):
    """Returns its raylet, under which all of the node's work runs."""
    settings = {"gcs_server_port": 6379, "include_dashboard": False} if head else {}
    node = cluster().add_node(num_cpus=cpus, node_ip_address="127.0.0.1", **settings)
    return psutil.Process(node.all_processes["raylet"][0].process.pid)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def failure(model, **settings):
    try:
        with serve(model, **RAY | settings):
            raise AssertionError("it started")
    except RuntimeError as error:
        return str(error).strip().splitlines()[-1]


def smoke(model):
    start_node(1, head=True)
    with serve(model, **RAY) as server:
        reply = Stream(server, prompt(100)).finish()
        assert server.stop() == 0
    return {"prompt": prompt(100), "tokens": reply.tokens, "logprobs": reply.logprobs}


def two_nodes(model):
    start_node(1, head=True)
    second = start_node(1)
    os.chdir(model)  # which is not where Ray was started
    with serve(".", dp=2, **RAY) as server:
        assert [core.cwd() for core in cores_under(os.getpid())] == [str(Path.cwd())] * 2
        assert len(list(Path.home().glob("ray/session_2*/kvtier-*"))) == 2
        cold, fetched = [Stream(server, prompt(100), LONG).finish() for _ in range(2)]
        assert (fetched.logprobs, fetched.cached) == (cold.logprobs, {"peer": 96})

        # The node's core is spared, and must end by itself.
        (core,) = cores_under(second.pid)
        doomed = [p for p in (second, *second.children(recursive=True)) if p != core]
        core.suspend()  # to learn which replica it is, and make it the next in turn
        until(lambda: "stuck" in states(server))
        if states(server)[0] != "stuck":
            Stream(server, prompt(9), 1).finish()
        core.resume()
        stream = Stream(server, prompt(100), LONG)
        kill(doomed)
        assert stream.finish().logprobs == cold.logprobs
        assert [count > LONG + 1 for count in generated(server) if count] == [True]
        assert server.stop() == 0
    until(lambda: not cores_under(os.getpid()), 25)
    assert not list(Path.home().rglob("kvtier-*"))
    return {"prompt": prompt(100), "tokens": cold.tokens, "logprobs": cold.logprobs}


def shared_group(model):
    start_node(1, head=True)
    second = start_node(1)
    group = RAY | {"dp": 2, "prefill_replicas": 1, "replica_group": "ours"}
    with serve(model, **group) as first, serve(model, **group) as other:
        assert len(cores_under(os.getpid())) == 2
        assert "replica_group" in refusal(other, "/admin/sleep")

        cold = Stream(first, prompt(500), 500).finish()
        assert (cold.cached, generated(other)) == ({}, [500, 1])
        streams = [Stream(server, prompt(500), 500) for server in (first, other)]
        for stream in streams:
            assert (stream.finish().logprobs, stream.cached) == (cold.logprobs, {"device": 496})

        start_node(2)
        assert json.load(post(first, "/admin/replicas/add")) == {"replica": 2}
        until(lambda: states(other) == ["serving"] * 3)
        kill([second, *second.children(recursive=True)])
        until(lambda: other.stats()["core_restarts"] == first.stats()["core_restarts"] == 1)
        post(other, "/admin/replicas/remove", replica=0)
        until(lambda: len(states(first)) == 2)

        assert first.stop() == 0
        assert Stream(other, prompt(500), 500).finish().logprobs == cold.logprobs
        assert len(cores_under(os.getpid())) == 2
    until(lambda: not cores_under(os.getpid()), 5)
    return {"prompt": prompt(500), "tokens": cold.tokens, "logprobs": cold.logprobs}


def refusals(model):
    causes = [failure(model)]
    start_node(1, head=True)
    causes.append(failure(model, dp=3))
    with serve(model, replica_group="ours", **RAY) as server:
        causes.append(failure(model, replica_group="ours", page_size=32))
        causes.append(refusal(server, "/admin/replicas/add"))
        assert len(Stream(server, prompt(20)).finish().tokens) == 8
    return causes


def further_rank(model):
    from engine.config import make_config
    from engine.core.ray import placements
    from engine.core.ray.rank_host import rank_spawner
    from engine.ipc.mailbox import Mailbox
    from engine.protocol import messages as m

    async def run():
        placements.connect()
        placements.create(name := placements.ReplicaName("ours", 0), [{"CPU": 1}] * 2, shared=False)
        inbox = Mailbox()
        process = await rank_spawner(str(name), 1)("engine.core.main", m.ToFrontend, inbox)
        process.send(m.StartCore(make_config(model=model, max_model_len=5000), model))
        heard = []
        while not (heard and isinstance(heard[-1], m.Closed)):
            heard += await inbox.receive()
        await process.stop(0)
        return heard[0].reason

    start_node(2, head=True)
    return asyncio.run(run())


def ranks():
    below = psutil.Process().children(recursive=True)
    return [p for p in below if p.status() != "zombie" and RANK in p.cmdline()]


def ranks_on_two_nodes(model):
    start_node(1, head=True)
    second = start_node(1)
    os.chdir(model)
    assert "no room" in failure(model, tp=2, pp=2)
    with serve(model, tp=2, **RAY) as server:
        cold = Stream(server, prompt(100), 200).finish()
        (rank,), (core,) = ranks(), cores_under(os.getpid())
        assert rank.cwd() == str(Path.cwd())
        assert (second in rank.parents()) != (second in core.parents())
        stream = Stream(server, prompt(100), 200)
        rank.kill()
        assert stream.finish().logprobs == cold.logprobs
        assert server.stats()["core_restarts"] == 1
        assert server.stop() == 0
    until(lambda: not cores_under(os.getpid()) + ranks(), 25)
    return {"prompt": prompt(100), "tokens": cold.tokens, "logprobs": cold.logprobs}


def stages_fetch_from_peers(model):
    """A replica is split over two nodes, so its ranks share no folder of sockets."""
    start_node(3, head=True)
    start_node(1)
    with serve(model, dp=2, pp=2, **RAY) as server:
        cold, fetched = [Stream(server, prompt(100)).finish() for _ in range(2)]
        assert (fetched.logprobs, fetched.cached) == (cold.logprobs, {"peer": 96})
        assert server.stop() == 0
    return {"prompt": prompt(100), "tokens": cold.tokens, "logprobs": cold.logprobs}


def ranks_prefill(model, transport="socket"):
    def rank_of(core):
        """The one that torch.distributed has connected to it."""
        ends = {link.raddr for link in core.net_connections() if link.raddr}
        (rank,) = [p for p in ranks() if ends & {link.laddr for link in p.net_connections()}]
        return rank

    start_node(2, head=True)
    start_node(2)
    with serve(model, tp=2, peer_transport=transport, **RAY | SPLIT) as server:
        return interrupt_a_prefill(server, rank_of)


def ranks_prefill_through_nixl(model):
    os.environ |= {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}
    return ranks_prefill(model, "nixl")


def abandoned(model):
    """A frontend attaches, and is never heard from again."""
    import ray

    from engine.core.ray import placements
    from engine.replicas.ray import hosts

    class Hasty(hosts.ReplicaHost):
        def __init__(self, *arguments):
            hosts.POLL_SECONDS, hosts._LEASE_SECONDS, hosts._UNUSED_SECONDS = 0.1, 2, 1
            super().__init__(*arguments)

    start_node(1, head=True)
    placements.connect()
    placements.create(name := placements.ReplicaName("ours", 0), [{"CPU": 1}], shared=True)
    options = placements.in_bundle(placements.find(name), 0)
    host = ray.remote(Hasty).options(**options, lifetime="detached").remote(str(name), True, True)
    ray.get(host.attach.remote("engine.core.main", "/"))
    before = len(cores_under(os.getpid()))
    until(lambda: not placements.find_all("ours"))
    return [before, len(cores_under(os.getpid()))]


def reattached(model):
    """A frontend that has lost touch with its own replica comes again. Gives the cores' ids."""
    import ray

    from engine.core.ray import placements
    from engine.replicas.ray import hosts

    start_node(1, head=True)
    placements.connect()
    name = str(placements.ReplicaName("ours", 0))
    host, cores = ray.remote(num_cpus=1)(hosts.ReplicaHost).remote(name, False, False), []
    for _ in range(2):
        ray.get(host.attach.remote("engine.core.main", "/"))
        cores += [core.pid for core in cores_under(os.getpid())]
    return cores


def main(scenario, model, home):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    assert not psutil.net_connections(), "this is not a network namespace of its own"
    Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: test\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # compiled kernels
    os.environ |= {"HOME": home, "RAY_ADDRESS": ADDRESS, "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": home, "TMPDIR": home}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1)
    try:
        Path(home, "result.json").write_text(json.dumps(globals()[scenario](model)))
    finally:
        kill(psutil.Process().children(recursive=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a Ray client would wait for its cluster
