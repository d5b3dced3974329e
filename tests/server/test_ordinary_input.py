"""What clients really send is served, and whatever is not honoured is named."""

import json
import socket
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import pytest

from tests.support.http import serve_here

CHAT, ADMIN = "/v1/chat/completions", "admin-secret"
IGNORED, UNENFORCED = "X-Kvtier-Ignored-Fields", "X-Kvtier-Unenforced-Keywords"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "temperature": 0}
SET = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
TOOL = {"type": "function", "function": {"name": "label", "parameters": SET}}


@pytest.fixture(scope="module")
def server(tiny):
    with serve_here(tiny, admin_key=ADMIN) as running:
        yield running


def post(server, route, body):
    """The status, the headers and the text."""
    data, key = json.dumps(body).encode(), {"Authorization": f"Bearer {ADMIN}"}
    try:
        reply = urllib.request.urlopen(urllib.request.Request(server.url + route, data, key))
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.headers, reply.read().decode()


def test_unknown_fields_change_nothing_and_are_named_and_logged_once(server):
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}, "tone": 1}
    noisy = HELLO | {
        "messages": [{"role": "user", "content": [part], "mood": 1}],
        "tools": [TOOL | {"defer_loading": True}],
        "stream_options": {"novel": 1},
        "top_a": 0.5,
        "a\r\nb: é": 1,
    }
    _, headers, plain = post(server, CHAT, HELLO | {"tools": [TOOL]})
    assert IGNORED not in headers
    for _ in range(2):
        _, headers, text = post(server, CHAT, noisy)
    assert headers[IGNORED].split(", ") == [
        "messages[].content[].tone",
        "messages[].mood",
        "tools[].defer_loading",
        "stream_options.novel",
        "top_a",
        "a%0D%0Ab%3A%20%C3%A9",
    ]
    assert json.loads(text)["choices"] == json.loads(plain)["choices"]
    assert json.loads(text)["usage"]["prompt_tokens"] == json.loads(plain)["usage"]["prompt_tokens"]
    assert server.log.count("field top_a") == 1


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/v1/completions", {"prompt": "a", "stream": True, "new": 1}, "new"),
        ("/v1/embeddings", {"input": "a", "new": 1}, "new"),
        (
            "/generate",
            {"inputs": "a", "parameters": {"max_new_tokens": 1, "new": 1}},
            "parameters.new",
        ),
        ("/native/generate", {"prompt": "a", "params": {"max_tokens": 1, "new": 1}}, "new"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": "a", "new": 1}], "max_output_tokens": 1},
            "input[].new",
        ),
    ],
)
def test_every_route_ignores_a_field_that_it_does_not_know(server, route, body, named):
    status, headers, _ = post(server, route, body)
    assert (status, headers[IGNORED]) == (200, named)


def test_a_keyword_is_skipped_and_named_unless_the_caller_is_strict(server):
    def format(**more):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": SET, **more}}}

    for fields in (format(), {"tools": [TOOL], "stream": True}):
        status, headers, _ = post(server, CHAT, HELLO | fields)
        assert (status, headers[UNENFORCED]) == (200, "uniqueItems")
    for fields in (format(strict=True), {"structured_outputs": {"json": SET}}):
        status, _, text = post(server, CHAT, HELLO | fields)
        assert status == 400 and "`uniqueItems` at #/properties/tags" in text


def test_a_stop_string_ends_a_structured_reply_and_an_empty_one_is_none(server):
    for stop, expected in (("c", "ab"), ("", "abcd"), ([""], "abcd")):
        fields = {"structured_outputs": {"regex": "abcd"}, "stop": stop, "max_tokens": 9}
        _, _, text = post(server, CHAT, HELLO | fields | {"store": True})
        assert json.loads(text)["choices"][0]["message"]["content"] == expected


def test_each_chunk_can_carry_the_usage_so_far(server):
    options = {"stream_options": {"continuous_usage_stats": True}, "return_token_ids": True}
    _, _, text = post(server, CHAT, HELLO | options | {"stream": True, "ignore_eos": True})
    made = 0
    for line in text.split("\n\n")[:-2]:
        chunk = json.loads(line.removeprefix("data: "))
        made += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == made
        assert "cached_tokens_by_tier" in chunk["usage"]["prompt_tokens_details"]
    assert made == 3


def test_a_response_may_be_asked_to_be_stored_and_may_follow_a_cut_call(server):
    call = {"type": "function_call", "call_id": "c", "name": "label", "arguments": '{"ta'}
    result = {"type": "function_call_output", "call_id": "c", "output": "cut off"}
    items = [{"role": "user", "content": "Hi"}, call, result]
    status, _, text = post(
        server, "/v1/responses", {"input": items, "store": True, "max_output_tokens": 1}
    )
    assert (status, json.loads(text)["store"]) == (200, True)


def test_warming_takes_the_very_body_of_a_chat_and_no_clearing_ignores_a_field(server):
    body = HELLO | {"model": "m", "tools": [TOOL], "cache_salt": "warm", "stream": True}
    warmed = json.loads(post(server, "/admin/cache/warm", body)[2])["usage"]
    assert warmed["completion_tokens"] == 0
    for route, fields in (
        ("/admin/cache/clear", {"cache_salt": "other"}),
        ("/admin/cache/clear", {"cache_salt": None}),
        ("/admin/cache/clear?cache_salt=other", {}),
        ("/admin/sleep", {"cache_salt": "other"}),
    ):
        status, _, text = post(server, route, fields)
        assert status == 400 and "cache_salt" in text
    usage = json.loads(post(server, CHAT, body | {"stream": False})[2])["usage"]
    assert (
        usage["prompt_tokens_details"]["cached_tokens"] == (warmed["prompt_tokens"] - 1) // 16 * 16
    )


@pytest.mark.parametrize(
    "header",
    [
        b"Authorization : Bearer hush",
        b"Authorization: Bearer hush\x00",
        b"Authorization: Bearer hush" + b"h" * 9000,
        b"Content-Length: hush",
        b"X-Hush: hush\r\nContent-Encoding: gzip\r\nContent-Length: 4",
    ],
    ids=range(5),
)
def test_a_malformed_header_stays_out_of_the_log(server, header):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), 30) as link:
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n%b\r\n\r\nhush" % header)
        assert b" 400 " in link.recv(100)
    assert "hush" not in server.log.lower()
