"""HTTP calls to a real server, light enough for a script that should not import torch."""

import json
import os
import random
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.server import Server

LONG = 900
SPLIT = {"dp": 2, "prefill_replicas": 1, "max_num_batched_tokens": 4, "max_num_seqs": 2}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def serve(model, **settings):
    usual = {"served_model_name": "m", "device": "cpu", "dtype": "float32", "admin_key": "admin"}
    usual |= {"host_cache": 0, "disk_cache": 0, "device_cache_tokens": 4096, "enforce_eager": True}
    usual["peer_transport"] = "socket"
    return Server(model, **usual | settings)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def post(server, path, **body):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer admin"}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    return _DIRECT.open(request, timeout=120)


def refusal(server, path, **body):
    try:
        post(server, path, **body)
    except urllib.error.HTTPError as error:
        return json.load(error)["error"]["message"]
    raise AssertionError(f"{path} was not refused")


class Stream:
    """A reply whose first token has come."""

    def __init__(self, server, tokens, max_tokens=8):
        params = {"max_tokens": max_tokens, "seed": 1, "logprobs": 0, "ignore_eos": True}
        lines = post(server, "/native/generate", prompt=tokens, params=params)
        self._events = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
        self._first = next(self._events)

    def finish(self):
        deltas = [self._first, *self._events]
        assert deltas[-1].get("usage"), deltas[-1]
        entries = [entry for delta in deltas for entry in delta["logprobs"]]
        self.tokens = [entry["token_id"] for entry in entries]
        self.logprobs = [entry["logprob"] for entry in entries]
        self.cached = {k: n for k, n in deltas[-1]["usage"]["cached_tokens_by_tier"].items() if n}
        return self


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def states(server):
    return [replica["state"] for replica in server.stats()["replicas"]]


def generated(server):
    return [r["stats"] and r["stats"]["generated_tokens"] for r in server.stats()["replicas"]]


def interrupt_a_prefill(server, victim_of):
    """On a server with `SPLIT`, kill one of the prefill replica's processes while pages move."""

    def moved():
        return server.stats()["replicas"][0]["stats"]["peer"]["loaded_pages"]

    def computed():
        return server.stats()["replicas"][0]["stats"]["computed_tokens"]

    Stream(server, prompt(100, 1), 1).finish()
    assert (moved(), computed()) == (6, 4)
    cores = cores_under(os.getpid())
    cores[0].suspend()  # to learn which replica it is
    until(lambda: "stuck" in states(server))
    prefill = cores[states(server)[0] == "stuck"]
    cores[0].resume()
    until(lambda: states(server) == ["serving"] * 2)

    victim = victim_of(prefill)
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(lambda: Stream(server, prompt(1000)).finish())
        while moved() == 6:
            assert not asking.done()
        victim.kill()
        reply = asking.result()
    assert (reply.cached, moved() < 6 + 62) == ({}, True)

    until(lambda: server.stats()["core_restarts"] == 1 and states(server) == ["serving"] * 2)
    before = computed()
    Stream(server, prompt(100, 2), 1).finish()
    assert computed() - before == 4
    return {"prompt": prompt(1000), "tokens": reply.tokens, "logprobs": reply.logprobs}


def cores_under(pid):
    """Oldest first."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        try:
            found += [process] * ("engine.core.main" in process.cmdline())
        except psutil.NoSuchProcess:
            continue
    return sorted(found, key=lambda process: (process.create_time(), process.pid))
