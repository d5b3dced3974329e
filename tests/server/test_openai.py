"""The OpenAI routes of a real server, through the real client."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.http import answer, client, serve
from tests.support.models import VOCABULARY, prompt

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, api_key="none", admin_key="admin", device_cache_tokens=900) as running:
        yield running


@pytest.fixture
def api(server):
    with client(server) as opened:
        yield opened


def call(server, path, body=None, key="none"):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_models_health_and_stats(server, api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("m").id] == ["m"]
    assert call(server, "/health", key="wrong") == (200, {"status": "ok"})
    assert {"running": 0, "queued": 0}.items() <= server.settle().items()


@pytest.mark.parametrize("seed", range(4))
def test_a_streamed_chat_equals_the_unstreamed(api, seed):
    request = {"model": "m", "messages": HELLO, "max_tokens": 60, "seed": seed, "logprobs": True}
    whole = api.chat.completions.create(**request, stop=["a", "Z"])
    *chunks, last = api.chat.completions.create(
        **request, stop=["a", "Z"], stream=True, stream_options={"include_usage": True}
    )
    choice, pieces = whole.choices[0], [chunk.choices[0] for chunk in chunks]
    assert pieces[0].delta.role == choice.message.role == "assistant"
    assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
    entries = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
    assert entries == choice.logprobs.content
    assert pieces[-1].finish_reason == choice.finish_reason
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(entries)


def test_a_streamed_completion_equals_the_unstreamed(api):
    request = {"model": "m", "prompt": "Once", "max_tokens": 50, "temperature": 0, **ENDLESS}
    whole = api.completions.create(**request)
    chunks = api.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert (whole.choices[0].finish_reason, whole.usage.total_tokens) == ("length", 55)


def test_sampling_settings_take_effect(api):
    def text(**options):
        return api.completions.create(model="m", prompt="a", **options).choices[0].text

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert text(temperature=0) == text(top_p=0) == text(temperature=1e-300) != text(seed=1)
    assert text(temperature=0) == text(extra_body={"top_k": 1})


def test_usage_counts_cached_tokens_by_tier(server):
    tokens = prompt(50, seed=77)
    assert [answer(server, tokens).cached for _ in range(2)] == [{}, {"device": 48}]


BAD = [
    (b"{not json", 400, "not valid JSON"),
    (b"[" * 100_000, 400, "not valid JSON"),
    (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
    (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
    ([], 400, "object"),
    ({"model": "other", "prompt": "a"}, 404, "'other' does not exist"),
    ({}, 400, "prompt"),
    ({"prompt": ""}, 400, "empty"),
    ({"prompt": [VOCABULARY]}, 400, "outside the vocabulary"),
    ({"prompt": [2**70]}, 400, "outside the vocabulary"),
    ({"prompt": [1] * 1024}, 400, "context holds 1024"),
    ({"prompt": [1] * 950}, 400, "page pool holds 912"),
    ({"prompt": "a", "top_p": 2}, 400, "top_p"),
    ({"prompt": "a", "temprature": 2}, 400, "did you mean `temperature`"),
    ({"prompt": "a", "maxTokens": 2}, 400, "did you mean `max_tokens`"),
    ({"prompt": "a", "suffix": "b"}, 400, "filling in the middle"),
    ({"prompt": "a", "stop_sequences": ["b"]}, 400, "stop_sequences is not supported"),
    ({"prompt": "a", "do_sample": False}, 400, "use temperature 0"),
    (
        {"prompt": "a", "response_format": {"type": "json_object", "schema": {"type": []}}},
        400,
        "no JSON",
    ),
    ({"prompt": "a", "max_tokens": 4.5}, 400, "max_tokens"),
    ({"prompt": [[]] * 100_001}, 400, "objects and arrays"),
    ({"prompt": '[{\\"' * 100_001}, 400, "too long"),
    ({"prompt": [[1] * 900] * 8, "prompt_logprobs": 20, "n": 32}, 400, "prompt logprobs"),
]


def test_bad_requests_name_their_cause_while_other_streams_go_on(server):
    expected = answer(server, "steady", 800)
    with ThreadPoolExecutor() as pool:
        steady = pool.submit(answer, server, "steady", 800)
        for body, status, cause in BAD:
            code, reply = call(server, "/v1/completions", body)
            assert (code, cause in reply["error"]["message"]) == (status, True), reply
        assert steady.result() == expected


def test_a_streamed_request_is_refused_with_a_status_too(api):
    with pytest.raises(openai.BadRequestError) as caught:
        api.completions.create(model="m", prompt=[1] * 2000, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_a_body_with_a_bom_and_nulls_reads_the_same(server):
    body = b'\xef\xbb\xbf{"prompt": "a",\r\n"stop": null, "top_p": null, "max_tokens": 1}\r\n'
    assert call(server, "/v1/completions", body)[0] == 200


def test_a_client_that_leaves_is_cancelled(server, api):
    before = server.settle()["generated_tokens"]
    with api.completions.create(
        model="m", prompt="a", max_tokens=900, stream=True, **ENDLESS
    ) as stream:
        next(stream)
    assert server.settle()["generated_tokens"] - before < 900


def test_each_key_opens_only_its_routes(server):
    assert call(server, "/v1/models", key="admin")[0] == 401
    assert call(server, "/stats", key="é")[0] == 401
    assert call(server, "/admin/cache/clear", {})[0] == 401
    assert call(server, "/nowhere")[0] == 404


@pytest.mark.parametrize(
    ("path", "status", "hint"),
    [
        ("/chat/completions", 404, "did you mean /v1/chat/completions?"),
        ("/v1/v1/messages", 404, "did you mean /v1/messages?"),
        ("/v1/health/", 404, "did you mean /health?"),
        ("/nowhere", 404, "/openapi.json"),
        ("/v1/completions", 405, "takes POST, not GET"),
    ],
)
def test_a_wrong_path_or_method_gets_a_hint(server, path, status, hint):
    found, body = call(server, path)
    assert found == status and hint in str(body)


def test_warming_and_clearing(server):
    tokens = prompt(50, seed=78)
    assert call(server, "/admin/cache/warm", {"prompt": tokens}, "admin")[0] == 200
    assert answer(server, tokens).cached == {"device": 48}
    assert call(server, "/admin/cache/clear", {}, "admin") == (200, {"cleared": True})
    assert answer(server, tokens).cached == {}


def test_an_idle_server_does_not_wake(server):
    def wakeups():
        return sum(process.num_ctx_switches().voluntary for process in server.processes)

    server.settle()
    time.sleep(0.3)
    before = wakeups()
    time.sleep(1)
    assert wakeups() - before < 10  # the second may hold one of the supervisor's probes
