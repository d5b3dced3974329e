"""Metrics, scraped from a real server and pushed to receivers on loopback."""

import asyncio
import json
import logging
import re
import signal
import socket
import time
import urllib.request
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from prometheus_client.parser import text_string_to_metric_families

from engine.errors import InvalidRequest
from engine.protocol.latency import Latencies
from engine.protocol.stats import Stats
from engine.validation import checked
from server.config import ServerConfig
from server.metrics import push, reading
from server.metrics.statsd import StatsD
from tests.support.core import open_core
from tests.support.http import answer, serve
from tests.support.models import prompt
from tiers.pages import MemoryStats

PAGE_BYTES = 16 * 2 * 2 * 2 * 64 * 2  # tokens, layers, K and V, heads, their size, float16


def parse(text):
    return {
        ":".join([sample.name.removeprefix("kvtier_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(server):
    with urllib.request.urlopen(f"{server.url}/metrics") as reply:
        return parse(reply.read().decode())


def udp_socket():
    opened = socket.socket(type=socket.SOCK_DGRAM)
    opened.bind(("127.0.0.1", 0))
    opened.settimeout(10)
    return opened


def address(bound):
    return "{}:{}".format(*bound.getsockname())


@pytest.fixture(scope="module")
def statsd():
    with udp_socket() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(tiny, statsd, tmp_path_factory):
    """The device holds one prompt of ten pages, and the host three."""
    tiers = {"device_cache_tokens": 176, "host_cache": 32 * PAGE_BYTES}
    tiers["disk_cache_dir"] = tmp_path_factory.mktemp("cache")
    with serve(tiny, statsd=address(statsd), **tiers) as running:
        yield running


def test_the_metrics_agree_with_what_clients_were_told(server):
    seeds, reused = [0, 0, 1, 0, 2, 3, 4, 5, 6, 1], Counter()
    started = time.monotonic()
    for seed in seeds:
        reused.update(answer(server, prompt(161, seed), max_tokens=8).cached)
        server.settle()
    elapsed, metrics = time.monotonic() - started, scrape(server)

    for tier in ("device", "host", "disk"):
        assert metrics[f"tier_hit_tokens_total:{tier}"] == reused[tier] > 0
        assert 0 < metrics[f"tier_used_bytes:{tier}"] <= metrics[f"tier_capacity_bytes:{tier}"]
    assert metrics["prompt_tokens_total"] == 161 * len(seeds)
    assert metrics["generated_tokens_total"] == 8 * len(seeds)
    assert metrics["tier_capacity_bytes:host"] == 32 * PAGE_BYTES
    from_disk, from_host = (reused[tier] // 16 * PAGE_BYTES for tier in ("disk", "host"))
    assert metrics["tier_read_bytes_total:disk"] == from_disk
    assert metrics["tier_read_bytes_total:host"] == from_disk + from_host
    assert metrics["tier_written_bytes_total:disk"] == 70 * PAGE_BYTES
    assert metrics["tier_written_bytes_total:host"] == 70 * PAGE_BYTES
    assert metrics["tier_evicted_pages_total:host"] > metrics["tier_evicted_pages_total:disk"] == 0
    assert 0 < metrics["saved_prefill_seconds_total"] < 3 * metrics["busy_seconds_total"]

    assert metrics["first_token_seconds_count"] == len(seeds)
    assert metrics["inter_token_seconds_bucket:10.0"] == 7 * len(seeds)
    waited = metrics["first_token_seconds_sum"] + metrics["inter_token_seconds_sum"]
    assert metrics["busy_seconds_total"] / 2 < waited < elapsed

    assert metrics["vllm:prefix_cache_hits_total:m"] == sum(reused.values())
    assert metrics["vllm:generation_tokens_total:m"] == 8 * len(seeds)
    assert metrics["vllm:num_requests_waiting:m"] == metrics["vllm:kv_cache_usage_perc:m"] == 0
    assert metrics["vllm:time_to_first_token_seconds_count:m"] == len(seeds)
    assert metrics["vllm:cache_config_info:16:m:11"] == 1
    answer(server, prompt(30), cache_salt="private")
    latest = server.stats()["recent_requests"][-2:]
    seen = [(one["cache_miss_reason"], one["cached_tokens_by_tier"]["disk"]) for one in latest]
    assert seen == [("never_seen", 0), (None, 160)]


def test_grafanas_panels_ask_only_for_metrics_that_exist(server):
    dashboard = json.loads((Path(__file__).parents[2] / "examples/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    asked = set(re.findall(r"kvtier_(\w+)", " ".join(queries)))
    assert len(asked) > 15 and asked <= {name.partition(":")[0] for name in scrape(server)}


async def test_a_hit_right_after_a_restart_has_its_price(tiny, tmp_path):
    saved = []
    for _ in range(2):
        async with open_core(tiny, disk_cache_dir=tmp_path) as core:
            await core.generate(prompt(40))
            saved.append((await core.settle()).saved_prefill_seconds)
    assert saved[0] == 0 < saved[1]


def test_the_flag_starts_the_push(server, statsd):
    assert "kvtier.up:1|g" in statsd.recv(2000).decode().split()


def test_it_answers_while_the_core_restarts(server):
    answer(server, "a")
    before = scrape(server)
    core = next(p for p in server.processes if "engine.core.main" in p.cmdline())
    core.send_signal(signal.SIGKILL)
    during = scrape(server)
    assert (before["up"], during["up"]) == (1, 0)
    assert during["first_token_seconds_count"] == before["first_token_seconds_count"]
    assert "requests_running" not in during


class Frontend:
    """As much of one as the metrics read."""

    healthy, core_restarts, latencies = True, 3, Latencies()
    generated = asked = 0
    hung = False

    async def stats(self):
        self.asked += 1
        if self.hung:
            await asyncio.Event().wait()
        return Stats(2, 1, 0, 0.0, 5, 0, self.generated, {}, 16, 100, MemoryStats(8, 4, 2, 0))


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


async def test_a_core_that_hangs_reads_as_down(monkeypatch):
    monkeypatch.setattr(reading, "CORE_SECONDS", 0.01)
    frontend = Frontend()
    frontend.hung = True
    metrics = await reading.read_metrics(frontend)
    assert metrics.get_sample_value("kvtier_up") == 0
    assert metrics.get_sample_value("kvtier_core_restarts_total") == 3


async def test_with_no_receiver_nothing_is_scheduled():
    with push.pushing_metrics(Frontend(), ServerConfig(), 8000):
        assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_statsd_gets_gauges_whole_and_counters_as_growth():
    frontend = Frontend()
    with udp_socket() as receiver:
        sender = StatsD(address(receiver))
        for frontend.generated, growth in ((20_000_000, 20_000_000), (20_000_007, 7), (4, 4)):
            await sender.send(await reading.read_metrics(frontend))
            lines = receiver.recv(2000).decode().split()
            assert f"kvtier.generated_tokens:{growth}|c" in lines
            assert {"kvtier.requests_queued:1|g", "kvtier.tier_used_bytes.device:400|g"} < {*lines}


async def test_a_gateway_that_hangs_then_fails_costs_one_line_and_is_found_again(
    caplog, monkeypatch
):
    monkeypatch.setattr(push, "SEND_SECONDS", 0.3)
    caplog.set_level(logging.INFO, "kvtier")
    pushes = []

    async def receive(request):
        pushes.append((request.match_info["instance"], parse(await request.text())))
        if len(pushes) == 1:
            await until(lambda: len(pushes) > 1)
        return web.Response(status=500 if len(pushes) < 4 else 200)

    app = web.Application()
    app.router.add_put("/metrics/job/kvtier/instance/{instance}", receive)
    async with LoopbackServer(app) as gateway:
        config = ServerConfig(prometheus_gateway=str(gateway.make_url("/")), push_interval=0.01)
        with push.pushing_metrics(Frontend(), config, 8123):
            await until(lambda: len(pushes) > 5)
    instance, metrics = pushes[-1]
    assert instance == f"{socket.gethostname()}:8123"
    assert (metrics["requests_running"], metrics["preemptions_total"]) == (2, 5)
    levels = [record.levelname for record in caplog.records if record.name == "kvtier"]
    assert levels == ["WARNING", "INFO"]


@pytest.mark.parametrize("setting", ["prometheus_gateway", "statsd"])
async def test_a_dead_receiver_costs_one_line_without_its_password(setting, caplog):
    frontend = Frontend()
    with socket.socket() as tcp, udp_socket() as udp:
        tcp.bind(("127.0.0.1", 0))  # and never listens
        udp.connect(udp.getsockname())  # so it refuses all others
        targets = {"prometheus_gateway": f"http://me:secret@{address(tcp)}", "statsd": address(udp)}
        config = ServerConfig(**{setting: targets[setting]}, push_interval=0.01)
        with push.pushing_metrics(frontend, config, 8000):
            await until(lambda: frontend.asked > 4)
    (line,) = caplog.messages
    assert "do not reach" in line
    assert "secret" not in line


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("statsd", "localhost"),
        ("statsd", "localhost:70000"),
        ("prometheus_gateway", "localhost:9091"),
        ("push_interval", 0),
    ],
)
def test_a_bad_setting_is_refused_by_name(setting, value):
    with pytest.raises(InvalidRequest, match=setting):
        checked({setting: value}, ServerConfig)
