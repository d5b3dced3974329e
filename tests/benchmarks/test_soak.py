"""The soak runs at toy size, and each of its checks can fail."""

import dataclasses
import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.soak import large, streams
from benchmarks.soak.catalogue import Good
from benchmarks.soak.clients import Clients, Connector, Tally
from benchmarks.soak.migration import OldFolder
from benchmarks.soak.protocols import COMPLETIONS
from benchmarks.soak.verdict import KINDS, WATCHED, Record, judge, troubles

TALLY = Tally(
    outcomes=Counter(["right", "turned away", "left", "refused"]),
    right=Counter(["all", *KINDS, "continued", "across a kill", "retried"]),
    cached_tokens=Counter(["device", "host", "disk", "remote"]),
    miss_reasons=Counter(["damaged", "no_snapshot"]),
    remote_tokens=Counter([0, 1]),
)
STEADY, LEAKING = dict.fromkeys(WATCHED, [100] * 20), list(range(100, 104))
ONCE = "core_kills restarts worker_kills worker_restarts store_outages right_in_outages"
ONCE += " migrated_under_load kills_in_migration"
SOUND = Record(10, 5, TALLY, 100, memory=STEADY, **dict.fromkeys(ONCE.split(), 1))


def tally(**changes):
    return {"tally": dataclasses.replace(TALLY, **changes)}


def failures_of(record):
    return [finding.name for finding in judge(record) if finding.failed]


@pytest.mark.parametrize(
    ("changes", "failures"),
    [
        ({}, []),
        (tally(faults=Counter(["differs"])), ["requests that ended wrongly"]),
        (tally(statuses=Counter([200, 500])), ["5xx replies"]),
        (tally(remote_tokens=Counter({0: 16, 1: 0})), ["returns after which it gave hits"]),
        ({"offered": 50}, ["offered, requests/s"]),
        ({"restarts": 2}, ["core restarts without a kill"]),
        ({"worker_restarts": 2}, ["HTTP worker restarts without a kill"]),
        ({"lost_old_pages": 1}, ["version 1 pages lost"]),
        ({"unmigrated_pages": 1}, ["version 1 pages not migrated"]),
        ({"held": "3 pages"}, ["busy or holding pages at idle"]),
        ({"connections": 1}, ["connections open at idle"]),
        ({"orphans": 1}, ["processes left behind"]),
        ({"log": "Traceback (most recent call last)"}, ["tracebacks logged"]),
        ({"exit_code": -9}, ["exit code"]),
        ({"memory": STEADY | {"core": LEAKING}}, ["memory growth of core, %"]),
        ({"memory": {name: [100] for name in WATCHED[1:]}}, ["processes not watched"]),
    ],
)
def test_each_flaw_fails_its_own_check(changes, failures):
    assert failures_of(dataclasses.replace(SOUND, **changes)) == failures


def test_a_run_fails_for_each_trouble_that_never_happened():
    assert failures_of(Record(10, 5, offered=100, memory=STEADY)) == list(troubles(SOUND))


def test_a_lost_or_altered_old_page_is_counted(tmp_path):
    old = OldFolder(tmp_path, 8 << 20, num_prompts=1)
    old.stop_old_server()
    assert (old.count_lost(), old.count_unmigrated()) == (0, old.num_pages)
    lost, altered, *_ = (tmp_path / "v1/pages").iterdir()
    lost.unlink()
    altered.write_bytes(altered.read_bytes()[:-1] + b"?")
    assert old.count_lost() == 2


def reply(text="a", logprob=-1.0, finish="length"):
    choice = {"index": 0, "text": text, "logprobs": {"token_logprobs": [logprob]}}
    reuse = {"cached_tokens_by_tier": {}, "cache_miss_reason": None}
    usage = {"prompt_tokens_details": reuse}
    return json.dumps({"choices": [choice | {"finish_reason": finish}], "usage": usage})


def stream(*events):
    return "".join(f"data: {event}\n\n" for event in events)


@pytest.mark.parametrize(
    ("status", "body", "fault"),
    [
        (200, stream(reply(), "[DONE]"), None),
        (200, stream(reply(text="b"), "[DONE]"), "differs"),
        (200, stream(reply(logprob=-1.0000001), "[DONE]"), "differs"),
        (200, stream(reply(finish=None), "[DONE]"), "differs"),
        (200, stream(reply(), reply(), "[DONE]"), "differs"),
        (200, stream(reply()), "without [DONE]"),
        (200, stream(reply(), '{"error": {"message": "lost"}}', "[DONE]"), "lost"),
        (429, "no Retry-After", "429"),
        (503, "", "503"),
    ],
)
async def test_a_client_notices_a_wrong_reply(status, body, fault, monkeypatch):
    async def complete(request):
        if (await request.json()).get("stream"):
            return web.Response(status=status, text=body)
        return web.json_response(text=reply())

    app, dice = web.Application(), random.Random(0)
    app.router.add_post(COMPLETIONS.route, complete)
    monkeypatch.setattr(dice, "random", lambda: 0)  # always stream
    async with TestServer(app) as server, aiohttp.ClientSession(server.make_url("")) as session:
        clients = Clients(session, dice)
        await clients.take_references([Good(COMPLETIONS, ["a"], 1, {})])
        await clients.record(clients.read())
    assert [fault in found for found in clients.tally.faults] == ([True] if fault else [])
    assert clients.tally.outcomes["right"] == (fault is None)


@pytest.mark.parametrize("doomed", [True, False])
async def test_only_a_killed_workers_connection_may_break(doomed):
    breaks = [False, True, False]

    async def complete(request):
        if breaks.pop(0):
            if doomed:
                clients.doomed_ports.add(request.transport.get_extra_info("peername")[1])
            request.transport.abort()
        whole = not (await request.json())["stream"]
        return web.json_response(text=reply() if whole else stream(reply(), "[DONE]"))

    app = web.Application()
    app.router.add_post(COMPLETIONS.route, complete)
    async with (
        TestServer(app) as server,
        aiohttp.ClientSession(server.make_url(""), connector=Connector()) as session,
    ):
        clients = Clients(session, random.Random(0))
        await clients.take_references([Good(COMPLETIONS, ["a"], 1, {})])
        await clients.record(clients.read())
    assert (clients.tally.right["retried"], clients.tally.faults.total()) == (doomed, not doomed)


@pytest.mark.full
def test_mixed():
    """Rates and memory are not judged here."""
    command = [sys.executable, "-m", "benchmarks.soak", "--only=mixed", "--seconds=40", "--json"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    judged = [row for row in rows if not row["name"].startswith(("offered", "memory"))]
    assert judged
    assert [row for row in judged if row["failed"]] == []


@pytest.mark.full
def test_streams(tmp_path):
    """Speeds are not judged here."""
    found = {f.name: f.value for f in streams.run(tmp_path, few=4, many=20, rounds=1)}
    assert found["20 streams: most flowing at once"] == 20


@pytest.mark.full
def test_large_requests_get_the_status_that_they_should(tmp_path):
    statuses = [found for found in large.run(tmp_path, 0.05) if found.name.endswith("status")]
    assert len(statuses) == 9 and not [found for found in statuses if found.failed]
