"""`Client`, against a real server, and against stand-ins for one that is full or failing."""

import asyncio
import contextlib
import inspect
import subprocess
import sys
import time
from types import MappingProxyType

import msgspec
import numpy
import pytest
from aiohttp import test_utils, web

from engine import (
    Chat,
    Engine,
    EngineError,
    InvalidRequest,
    Overloaded,
    Retention,
    SamplingParams,
    Unavailable,
)
from engine.protocol.results import join_choices
from server.client import Client
from tests.support.http import client as openai_client
from tests.support.http import serve
from tests.support.models import prompt

MESSAGES = [{"role": "user", "content": "Grüße\u2028aus Köln"}]
ENDLESS = SamplingParams(ignore_eos=True)
PIECE = b'data: {"text":"a"}\n\n'
LAST = b'data: {"text":"z","finish_reason":"stop"}\n\n'


def params(**changes):
    return SamplingParams(**{"max_tokens": 8, "seed": 1, "ignore_eos": True} | changes)


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, api_key="key", admin_key="admin", max_num_seqs=128) as server:
        yield server


@pytest.fixture
async def client(server):
    async with Client(server.url, api_key="key", admin_key="admin") as client:
        yield client


def test_its_calls_are_the_engines():
    def calls(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {
            name: (inspect.signature(call), inspect.iscoroutinefunction(call))
            for name, call in found
            if not name.startswith("_")
        }

    assert "stream" in calls(Client)
    own, engines = calls(Client), calls(Engine)
    del own["with_model"]  # an engine has only one
    assert own == engines


def test_importing_it_loads_no_model_library():
    code = "import sys, server.client; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_every_kind_of_prompt_gets_the_reply_that_openais_routes_give(server, client):
    settings = {"model": "m", "max_tokens": 8, "seed": 1, "extra_body": {"ignore_eos": True}}
    with openai_client(server, "key") as api:
        chat = api.chat.completions.create(messages=MESSAGES, **settings).choices[0].message.content
        text = api.completions.create(prompt="Grüße", **settings).choices[0].text
        ids = api.completions.create(prompt=[5, 6, 7], **settings).choices[0].text
    assert len({chat, text, ids}) == 3
    for given, expected in [
        (MESSAGES, chat),
        (Chat(messages=MESSAGES), chat),
        ((MappingProxyType(MESSAGES[0]),), chat),
        ("Grüße", text),
        (range(5, 8), ids),
        (list(numpy.arange(5, 8)), ids),
    ]:
        assert (await client.generate(given, params())).text == expected


async def test_a_stream_adds_up_to_the_whole_choices(client):
    asked = params(n=3, max_tokens=40, logprobs=2, prompt_logprobs=1, logit_bias={7: 2.5})
    pieces = [delta async for delta in client.stream(prompt(9), asked)]
    choices = await client.generate_all(prompt(9), asked)
    assert len(pieces) > len(choices) == 3
    assert join_choices(pieces) == choices
    assert (len(choices[2].logprobs), len(choices[2].prompt_logprobs)) == (40, 8)
    assert choices[2].usage.completion_tokens == 40


async def test_the_logprob_of_a_token_that_was_ruled_out_survives_json(client):
    asked = params(top_k=1, logprobs=3, logprobs_mode="processed_logprobs")
    (_, best), *others = (await client.generate("a", asked)).logprobs[0].top
    assert best == 0
    assert all(logprob < -100 for _, logprob in others)


async def test_warm_fills_the_cache_under_its_salt_and_clear_empties_it(client):
    async def cached(salt):
        reply = await client.generate(prompt(65), params(cache_salt=salt, cache_store=False))
        return reply.usage.cached_tokens

    await client.warm(prompt(65), SamplingParams(cache_salt="a", cache_retention=[Retention()]))
    assert (await cached("a"), await cached("b")) == (64, 0)
    await client.clear_cache()
    assert await cached("a") == 0


@pytest.mark.parametrize("how", ["break", "cancel"])
async def test_leaving_early_aborts_the_request(server, client, how):
    before = (await client.stats())["generated_tokens"]
    if how == "break":
        async for _ in client.stream([1], ENDLESS):
            break
    else:
        task = asyncio.create_task(client.generate([1], ENDLESS))
        while not (await client.stats())["running"]:
            assert not task.done()
        task.cancel()
    after = (await asyncio.to_thread(server.settle))["generated_tokens"]
    assert after - before < 1000


async def test_more_than_a_hundred_streams_run_at_once(server, client):
    streams = [client.stream([token], ENDLESS) for token in range(120)]
    await asyncio.gather(*map(anext, streams))
    assert (await client.stats())["running"] == 120
    await asyncio.gather(*(stream.aclose() for stream in streams))
    await asyncio.to_thread(server.settle)


@pytest.mark.parametrize(
    ("given", "changes", "param", "code"),
    [
        (prompt(2000), {}, "prompt", "context_length_exceeded"),
        ([1, 9999], {}, "prompt", None),
        ([1, MESSAGES[0]], {}, "prompt", None),
        (MESSAGES[0], {}, "prompt", None),
        (b"bytes", {}, "prompt", None),
        ("\ud800", {}, "prompt", None),
        ("a", {"temperature": float("nan")}, "temperature", None),
        ("a", {"stop": "\ud800"}, "stop", None),
        ("a", {"min_tokens": 9}, "min_tokens", None),
        ("a", {"n": 2}, "n", None),
    ],
)
async def test_a_refusal_names_its_field(client, given, changes, param, code):
    with pytest.raises(InvalidRequest) as caught:
        await client.generate(given, params(**changes))
    assert (caught.value.param, caught.value.code) == (param, code)


async def test_a_wrong_key_or_url_is_named(server):
    async with Client(server.url, api_key="admin", admin_key="key") as client:
        with pytest.raises(EngineError, match="api_key is missing or wrong"):
            await client.generate("a")
        with pytest.raises(EngineError, match="admin_key is missing or wrong"):
            await client.clear_cache()
    async with Client(f"{server.url}/v1/", api_key="key") as client:
        assert "running" in await client.stats()
    async with Client(f"{server.url}/api", api_key="key") as client:
        with pytest.raises(EngineError, match="/api/stats answered 404"):
            await client.stats()
    with pytest.raises(Unavailable, match="async with"):
        await client.stats()
    with pytest.raises(EngineError, match="http://"):
        Client(server.url.removeprefix("http://"))


@contextlib.asynccontextmanager
async def stand_in(*replies, **settings):
    """A client of a server that gives these replies in turn, and the requests that it got."""
    requests = []

    async def answer(request):
        requests.append((time.monotonic(), await request.json()))
        return await replies[len(requests) - 1](request)

    app = web.Application()
    app.router.add_post("/native/generate", answer)
    async with (
        test_utils.TestServer(app) as server,
        Client(str(server.make_url("")), **settings) as client,
    ):
        yield client, requests


def status(code, **headers):
    async def reply(request):
        return web.Response(status=code, text="<html>not now</html>", headers=headers)

    return reply


def events(*chunks, then=None):
    async def reply(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(0.001)
        if then == "drop":
            request.transport.close()
        elif then == "stall":
            await asyncio.Event().wait()
        return response

    return reply


async def test_overload_is_retried_no_sooner_than_the_server_asks():
    busy = status(429, **{"Retry-After": "0.6"})
    async with stand_in(busy, status(503), events(LAST)) as (client, requests):
        assert (await client.generate("a")).text == "z"
    first, second, third = (when for when, _ in requests)
    assert second - first > 0.6
    assert third - second > 0.25


@pytest.mark.parametrize(
    ("reply", "error", "attempts"),
    [
        (status(429), Overloaded, 2),
        (status(503, **{"Retry-After": "soon"}), Unavailable, 2),
        (status(429, **{"Retry-After": "3600"}), Overloaded, 1),
        (status(500), EngineError, 1),
        (events(b"data: <html>\n\n"), EngineError, 1),
    ],
)
async def test_retries_end_with_a_typed_error(reply, error, attempts):
    async with stand_in(reply, reply, reply, max_retries=1) as (client, requests):
        with pytest.raises(EngineError) as caught:
            await client.generate("a")
    assert (caught.type, len(requests)) == (error, attempts)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (events(PIECE), "cut short"),
        (events(PIECE, LAST[:20], then="drop"), "cut short"),
        (events(PIECE, then="stall"), "timed out"),
        (events(PIECE, b'data: {"error":{"message":"gone"},"status":503}\n\n'), "gone"),
    ],
)
async def test_a_reply_that_breaks_off_is_an_error_and_is_not_retried(reply, message):
    async with stand_in(reply, events(LAST), timeout=0.5) as (client, requests):
        stream = client.stream("a")
        assert (await anext(stream)).text == "a"
        with pytest.raises(Unavailable, match=message):
            await anext(stream)
    assert len(requests) == 1


async def test_a_server_that_has_gone_is_unavailable():
    async with test_utils.TestServer(web.Application()) as server:
        url = str(server.make_url(""))
    async with Client(url) as client:
        with pytest.raises(Unavailable, match=f"connection to {url} failed"):
            await client.generate("a")


async def test_it_sends_no_defaults_and_reads_past_what_it_does_not_know():
    long = b"data: %b\n\n" % msgspec.json.encode({"text": "é" * 2**20, "novel": 1})
    chunks = [
        b": ping\n\n",
        long[:16],
        long[16:],
        b"event: delta\r\n",
        LAST.replace(b"\n", b"\r\n"),
    ]
    asked = SamplingParams(seed=0, cache_retention=[Retention(priority=9)])
    async with stand_in(events(*chunks)) as (client, requests):
        assert (await client.generate(Chat(messages=MESSAGES), asked)).text == "é" * 2**20 + "z"
    assert requests[0][1] == {
        "prompt": {"messages": MESSAGES},
        "params": {"seed": 0, "cache_retention": [{"priority": 9}]},
    }


async def test_a_reply_outlives_its_core(server, client):
    stream = client.stream([1], ENDLESS)
    await anext(stream)
    for child in server.processes[1:]:
        child.kill()
    assert [delta async for delta in stream][-1].finish_reason == "length"
