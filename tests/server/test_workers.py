"""With `--api-server-count`, several processes answer on one port, as one server."""

import asyncio
import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
import requests
from transformers import AutoModelForCausalLM

from engine.frontend import pacing
from engine.frontend.pacing import Pacer, with_outputs_joined
from engine.ipc.mailbox import Mailbox
from engine.protocol import messages as m
from engine.protocol.core_output import CacheHit, Output
from engine.protocol.results import Logprob
from tests.support.adapters import save_lora
from tests.support.http import answer, client, serve, serve_here
from tests.support.models import prompt, save_tiny_model

LONG = {"model": "m", "prompt": prompt(20), "max_tokens": 1000, "seed": 1}
LONG |= {"extra_body": {"ignore_eos": True}}
SETTINGS = {"api_server_count": 2, "admin_key": "admin", "max_num_seqs": 2, "max_queued": 1}


@pytest.fixture(scope="module")
def server(tiny):
    with serve_here(tiny, **SETTINGS) as running:
        yield running


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def workers():
    alive = filter(is_alive, psutil.Process().children())
    return [one for one in alive if "server.workers.main" in one.cmdline()]


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def only(index):
    """New connections go to this worker, since the other is held still."""
    other = workers()[1 - index]
    other.suspend()
    try:
        until(lambda: other.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        other.resume()


def from_each(ask):
    answers = []
    for index in (0, 1):
        with only(index):
            answers.append(ask())
    return answers


def admin(server, route, **body):
    headers = {"Authorization": "Bearer admin"}
    return requests.post(server.url + route, json=body, headers=headers, timeout=60)


def get(server, path):
    return requests.get(server.url + path, timeout=60)


def test_workers_share_the_cache_and_the_counts(server):
    before = server.settle()
    cold, warm = from_each(lambda: answer(server, prompt(40, 1)))
    assert cold == warm and (cold.cached, warm.cached) == ({}, {"device": 32})
    after = server.settle()
    firsts = (sum(each["latencies"]["first_token"]["counts"]) for each in (after, before))
    assert next(firsts) - next(firsts) == 2
    for page in from_each(lambda: get(server, "/metrics").text):
        assert f"kvtier_generated_tokens_total {float(after['generated_tokens'])}" in page
    assert requests.get(f"{server.url}/health?a=%20b", headers={"Host": "a:b"}).ok
    assert "/admin/weights" in get(server, "/openapi.json").json()["paths"]
    assert requests.post(f"{server.url}/admin/pause").status_code == 401


def test_the_queue_and_a_pause_are_the_whole_servers(server):
    assert admin(server, "/admin/pause").status_code == 200
    with client(server) as api, ThreadPoolExecutor() as threads:
        asked = [threads.submit(api.completions.create, **LONG | {"max_tokens": 4}) for _ in "1234"]
        until(lambda: any(one.done() for one in asked))
        for index in (0, 1):
            with only(index), pytest.raises(openai.RateLimitError, match="too many requests"):
                answer(server, [1])
        assert sum(one.done() for one in asked) == 1
        admin(server, "/admin/resume")
    assert sum(one.exception() is None for one in asked) == 3


def test_adapters_and_weights_change_for_every_worker(server, tiny, tmp_path):
    def ask(**extra):
        return answer(server, prompt(20), **extra)

    plain = ask()
    save_lora(AutoModelForCausalLM.from_pretrained(tiny), tmp_path / "lora")
    admin(server, "/v1/load_lora_adapter", lora_name="a", lora_path=str(tmp_path / "lora"))
    first, second = from_each(lambda: ask(adapter="a"))
    assert first == second != plain
    admin(server, "/v1/unload_lora_adapter", lora_name="a")
    for index in (0, 1):
        with only(index), pytest.raises(openai.NotFoundError):
            ask(adapter="a")

    def version():
        with client(server) as api:
            return api.completions.create(**LONG | {"max_tokens": 1}).system_fingerprint

    other = save_tiny_model(tmp_path / "other", initializer_range=0.1)
    assert admin(server, "/admin/weights", path=str(other), version="v2").status_code == 200
    assert from_each(version) == ["v2", "v2"] and ask() != plain


def test_a_response_that_one_worker_made_is_found_by_another(server):
    with only(0), client(server) as api:
        events = api.responses.create(model="m", input="Hi", max_output_tokens=16, stream=True)
        made = list(events)[-1].response
    with only(1), client(server) as api:
        assert api.responses.retrieve(made.id).output_text == made.output_text


def test_a_stop_string_ends_the_request_in_the_core(server):
    with client(server) as api:
        text = api.completions.create(**LONG | {"max_tokens": 60}).choices[0].text
        stop = next(character for character in text[5:] if character.isascii())
        stopped = api.completions.create(**LONG, stop=stop).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text.split(stop)[0], "stop")
    server.settle()


def test_a_worker_that_dies_is_replaced_and_its_requests_are_dropped(server):
    admin(server, "/admin/pause")
    victim, survivor = workers()
    with client(server) as api, ThreadPoolExecutor() as threads:
        with only(0):
            lost = [threads.submit(api.completions.create, **LONG) for _ in "1234"]
            until(lambda: any(one.done() for one in lost))
            victim.kill()
        assert sum(isinstance(one.exception(), openai.APIConnectionError) for one in lost) == 3
    before = server.stats()["generated_tokens"]
    admin(server, "/admin/resume")
    assert server.settle()["generated_tokens"] == before
    until(lambda: "The HTTP worker is back" in server.log)
    assert survivor in workers() and victim not in workers()
    first, second = from_each(lambda: answer(server, prompt(9)))
    assert first == second


def test_outputs_are_joined_but_never_across_another_message():
    def step(*request_ids, **fields):
        return m.Outputs([Output(one, [Logprob(one, 0)], **fields) for one in request_ids])

    steps = [step(1, 2), step(1, finish_reason="stop"), step(2, error="x"), m.Closed(), step(2)]
    first, closed, last = with_outputs_joined(steps)
    seen = [
        (one.request_id, len(one.tokens), one.finish_reason, one.error) for one in first.outputs
    ]
    assert seen == [(1, 2, "stop", None), (2, 1, None, None), (2, 1, None, "x")]
    assert (closed, last) == (m.Closed(), step(2))


def test_only_many_quick_streams_start_a_wait_and_never_a_first_token_or_another_message():
    def wait(streams, seconds_apart, *others, **fields):
        pacer, step = Pacer(), m.Outputs([Output(0, [], **fields)] * streams)
        for now in (1, 1 + seconds_apart):
            pacer.on_delivery([step], now)
        return pacer.wait([step, *others], 1 + 2 * seconds_apart)

    assert (wait(100, 0.002), wait(1000, 0.002)) == pytest.approx((0.023, 0.038))
    assert wait(1000, 0.041) == wait(1, 0.00005) == wait(64, 0.007) == 0
    assert wait(1000, 0.002, m.Abort(0)) == wait(1000, 0.002, cache_hit=CacheHit({}, None)) == 0


async def test_a_first_token_ends_a_wait(monkeypatch):
    monkeypatch.setattr(pacing, "_EVENTS_PER_SECOND", 1e-9)
    monkeypatch.setattr(pacing, "_BUSY_TOKENS_PER_SECOND", 0)
    monkeypatch.setattr(pacing, "_MAX_WAIT", 1e6)
    pacer, inbox, later = Pacer(), Mailbox(), m.Outputs([Output(0, [])])
    inbox.send(later)
    await pacer.receive(inbox)
    receiving = asyncio.create_task(pacer.receive(inbox))
    sent = [later, later, m.Outputs([Output(1, [], cache_hit=CacheHit({}, None))])]
    for message in sent:
        inbox.send(message)
        await asyncio.sleep(0)
    assert await receiving == sent


@pytest.mark.full
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_streams_outlive_a_core_and_drain_and_nothing_is_left(tiny, tmp_path, ending):
    (temporary := tmp_path / "tmp").mkdir()
    settings = SETTINGS | {"env": {"TMPDIR": str(temporary)}, "disk_cache_dir": tmp_path / "cache"}
    with serve(tiny, **settings, extra_models=[f"b={tiny}"]) as server, client(server) as api:
        expected = api.completions.create(**LONG).choices[0].text
        assert api.completions.create(**LONG | {"model": "b"}).choices[0].text == expected

        def across(event):
            stream = api.completions.create(**LONG, stream=True)
            first = next(stream).choices[0].text
            event()
            return first + "".join(chunk.choices[0].text for chunk in stream)

        cores = [one for one in server.processes if "engine.core.main" in one.cmdline()]
        assert across(lambda: [core.kill() for core in cores]) == expected
        processes = server.processes
        if ending == signal.SIGTERM:
            assert across(lambda: [one.terminate() for one in processes]) == expected
            assert server.process.wait(60) == 0
        else:
            server.process.kill()
            server.process.wait()
        until(lambda: not any(map(is_alive, processes)))
    assert not list(Path(temporary).glob("kvtier-workers-*"))
