import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from benchmarks.mooncake import Request, TraceError, read_trace
from benchmarks.simulated_tier import hit_rate
from benchmarks.trace import main

PROMPTS = [[1, 2], [3, 4], [5, 6], [1, 2], [3, 7]]
REQUESTS = [Request(1000 * second, blocks) for second, blocks in enumerate(PROMPTS)]
LINES = [
    json.dumps({"timestamp": request.timestamp, "input_length": 900, "hash_ids": request.hash_ids})
    for request in REQUESTS
]


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(LINES) + "\n")
    return path


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES).encode(),
        "\r\n".join(LINES).encode("utf-8-sig"),
        "\r\n".join(LINES).encode("utf-16"),
        "\r".join(LINES).encode(),
        ("\n" + "\n \n".join(LINES) + "\n\n").encode(),
        "\n".join(reversed(LINES)).encode(),
    ],
    ids=["plain", "bom and crlf", "utf-16", "cr", "blank lines", "out of order"],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, data):
    trace.write_bytes(data)
    assert read_trace(trace) == REQUESTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"timestamp": 1, "hash_ids": [1,', "truncated"),
        (b'{"timestamp": 1}', "missing required field `hash_ids`"),
        (b'{"timestamp": 1, "hash_ids": [1.5]}', "Expected `int`"),
        (b'{"timestamp": 1.8e18, "hash_ids": [1]}', "timestamp"),
        (b"\x80\x81", "malformed"),
    ],
)
def test_a_bad_line_is_named(trace, line, cause):
    trace.write_bytes(LINES[0].encode() + b"\r\n\r\n" + line)
    with pytest.raises(SystemExit, match=f"^error: .*trace.jsonl, line 3: .*{cause}"):
        main([str(trace), "--blocks", "4"])


def test_an_empty_or_missing_trace_is_refused(trace):
    trace.write_text("\n")
    with pytest.raises(TraceError, match="no blocks"):
        read_trace(trace)
    trace.unlink()
    with pytest.raises(TraceError, match="No such file"):
        read_trace(trace)


@pytest.mark.parametrize(
    "flags", [[], ["--blocks", "0"], ["--blocks", "4", "--block-tokens", "8"]], ids=str
)
def test_flags_that_make_no_sense_are_refused(trace, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([str(trace), *flags])
    assert "--block" in capsys.readouterr().err.splitlines()[-1]


def test_the_report_compares_three_policies(trace, capsys):
    # LRU drops each prompt just before it returns. The oracle keeps blocks 1, 2 and 3.
    main([str(trace), "--blocks", "4", "--json"])
    assert json.loads(capsys.readouterr().out) == {"ours": 0, "lru": 0, "oracle": 0.3}
    main([str(trace), "--blocks", "5", "--requests", "4"])
    assert capsys.readouterr().out.endswith("of 5: ours 12.5%, lru 12.5%, oracle 25.0%\n")


def test_a_block_is_found_only_after_the_same_prefix():
    assert hit_rate([Request(0, [1, 2]), Request(1, [3]), Request(2, [3, 2])], 10, "lru") == 1 / 5


def stand_in(complete):
    async def models(request):
        return web.json_response({"data": [{"id": "tiny"}]})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    return Server(app)


async def test_a_live_replay_reports_cached_tokens_by_tier(trace, capsys):
    seen = set()

    async def complete(request):
        body = await request.json()
        assert body["model"] == "tiny"
        prompt = body["prompt"]
        prefixes = {tuple(prompt[:end]) for end in range(8, len(prompt) + 1, 8)}
        cached = 8 * len(prefixes & seen)
        seen.update(prefixes)
        by_tier = {"device": min(cached, 8), "host": max(cached - 8, 0), "disk": 0}
        details = {"cached_tokens": cached, "cached_tokens_by_tier": by_tier}
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": details}
        return web.json_response({"usage": usage})

    async with stand_in(complete) as server:
        flags = ["--url", str(server.make_url("/v1/")), "--block-tokens", "8", "--json"]
        await asyncio.to_thread(main, [str(trace), *flags])
    shares = json.loads(capsys.readouterr().out)
    assert shares == {"cached": 0.3, "device": 0.2, "host": 0.1, "disk": 0}


async def test_a_live_replay_passes_on_the_servers_refusal(trace):
    async def refuse(request):
        return web.Response(status=400, text="the prompt is too long")

    def replay(url):
        with pytest.raises(SystemExit, match="answered 400: the prompt is too long"):
            main([str(trace), "--url", url])

    async with stand_in(refuse) as server:
        await asyncio.to_thread(replay, str(server.make_url("")))
