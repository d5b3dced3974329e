"""`python -m engine batch`, as a user runs it."""

import codecs
import json
import subprocess
import sys
import time

import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from engine import EngineError, SamplingParams
from engine.frontend.processed_request import ProcessedRequest
from engine.protocol.core_request import CoreRequest
from server.batch.lines import read_lines
from server.batch.runner import _sort_key
from server.cli import make_parser
from tests.support.models import prompt

FLAGS = ["--served-model-name=m", "--device=cpu", "--host-cache=0", "--disk-cache=0"]
MESSAGES = [{"role": "user", "content": "one\u2028line"}]


def request(custom_id, url="/v1/completions", **body):
    body = {"model": "m", "max_tokens": 4, "ignore_eos": True} | body
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False).encode()


def words(model, source, target, *flags):
    return ["batch", str(model), str(source), "-o", str(target), *FLAGS, *flags]


def start(*arguments):
    command = [sys.executable, "-m", "engine", *words(*arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def run(*arguments):
    """Every input here has a bad line."""
    process = start(*arguments)
    log = process.communicate(timeout=200)[1]
    assert process.returncode == 1 and "error: line" in log, log
    return log


def run_without_a_model(source, target, *flags):
    arguments = make_parser().parse_args(words("/no/such/model", source, target, *flags))
    arguments.run(arguments)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wait_for_more(path, count, process):
    while not path.exists() or path.read_bytes().count(b"\n") <= count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


BAD_LINES = [
    (b'{"custom_id": "cut', None, "invalid_json_line"),
    (b"[" * 100_000, None, "invalid_json_line"),
    (request("caf?", prompt="a").replace(b"?", b"\xe9"), None, "invalid_encoding"),
    (b"[1]", None, "invalid_line"),
    (request(None, prompt="a"), None, "invalid_line"),
    (request("get", prompt="a").replace(b"POST", b"GET"), "get", "invalid_line"),
    (request("text", prompt="again"), None, "duplicate_custom_id"),
    (request("url", "/v1/images"), "url", "invalid_url"),
    (request("long", prompt=prompt(2000)), "long", "context_length_exceeded"),
    (request("model", prompt="a", model="other"), "model", "model_not_found"),
    (request("stream", prompt="a", stream=True), "stream", "invalid_request_error"),
    (request("wide", prompt="a", n=9), "wide", "invalid_request_error"),
]


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    """One run over good lines, bad lines, and prompts whose prefixes take turns."""
    lines = [request("text", prompt="Hello"), b"", *(line for line, _, _ in BAD_LINES)]
    lines.append(request("chat", "/v1/chat/completions", messages=MESSAGES, n=3))
    responses = {"input": MESSAGES, "max_tokens": None, "max_output_tokens": 4}
    lines.append(request("response", "/v1/responses", **responses))
    lines.append(request("loose", prompt="a", max_tokens=3.0, n="2").replace(b"POST", b"post"))
    pooling = {"input": ["a", "b"], "max_tokens": None, "ignore_eos": None}
    lines.append(request("embed", "/v1/embeddings", **pooling))
    for turn in range(4):
        for group in range(6):
            tokens = prompt(256, seed=group // 2) + prompt(3, seed=turn)
            lines.append(
                request(f"shared {group} {turn}", prompt=tokens, cache_salt="ab"[group % 2])
            )
    folder = tmp_path_factory.mktemp("batch")
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    source.write_bytes(codecs.BOM_UTF8 + b"\r\n".join(lines))
    small = ["--device-cache-tokens=640", "--max-num-seqs=2", "--max-queued=1"]
    return source, target, run(tiny, source, target, *small)


def test_results_are_in_openais_format(mixed):
    found = {record["custom_id"]: record for record in records(mixed[1])}
    for name, kind, choices in (("text", Completion, 1), ("chat", ChatCompletion, 3)):
        record = found[name]
        assert list(record) == ["id", "custom_id", "response", "error"]
        assert list(record["response"]) == ["status_code", "request_id", "body"]
        assert (record["response"]["status_code"], record["error"]) == (200, None)
        body = kind.model_validate(record["response"]["body"])
        assert (len(body.choices), body.usage.completion_tokens) == (choices, 4 * choices)
    assert Response.model_validate(found["response"]["response"]["body"]).usage.output_tokens == 4
    assert found["loose"]["response"]["body"]["usage"]["completion_tokens"] == 6
    vectors = found["embed"]["response"]["body"]["data"]
    assert [(item["index"], len(item["embedding"])) for item in vectors] == [(0, 64), (1, 64)]


def test_a_bad_line_gives_an_error_record_with_its_number(mixed):
    _, target, log = mixed
    failed = {record["error"]["line"]: record for record in records(target) if record["error"]}
    assert {line: (r["custom_id"], r["error"]["code"]) for line, r in failed.items()} == {
        line: (custom_id, code) for line, (_, custom_id, code) in enumerate(BAD_LINES, 3)
    }
    statuses = [r["response"] and r["response"]["status_code"] for _, r in sorted(failed.items())]
    assert statuses == [None] * 8 + [400, 404, 400, 400]
    assert "%|" not in log  # a progress bar is for a terminal
    assert "has 41 results: 0 from earlier runs, 12 failed" in log


def test_a_shared_prefix_is_computed_once_though_the_cache_holds_only_two(mixed):
    shared = [r for r in records(mixed[1]) if str(r["custom_id"]).startswith("shared")]
    details = [r["response"]["body"]["usage"]["prompt_tokens_details"] for r in shared]
    assert sorted(detail["cached_tokens"] for detail in details) == [0] * 6 + [256] * 18


def test_the_requests_of_one_adapter_stay_together():
    processed_requests = [
        ProcessedRequest([1, end], SamplingParams(adapter=a), CoreRequest())
        for end in (3, 2)
        for a in "ab"
    ]
    order = [
        (processed.params.adapter, processed.prompt[-1])
        for processed in sorted(processed_requests, key=_sort_key)
    ]
    assert order == [("a", 2), ("a", 3), ("b", 2), ("b", 3)]


def test_a_killed_run_resumes_without_losing_or_repeating_a_result(tiny, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [request(str(i), prompt=prompt(5, seed=i), max_tokens=40) for i in range(80)]
    source.write_bytes(b"\n".join([b"bad", *lines, b"bad", lines[0]]))

    with start(tiny, source, target, "--max-num-seqs=2") as first:
        wait_for_more(target, 6, first)
        psutil.Process(first.pid).suspend()
        try:
            with pytest.raises(EngineError, match="another run is writing"):
                run_without_a_model(source, target)
        finally:
            first.kill()
    *kept, last = target.read_bytes().splitlines(keepends=True)
    assert len(kept) < 80
    target.write_bytes(b"".join(kept) + last[:-30])

    assert f"{len(kept)} from earlier runs, 3 failed" in run(tiny, source, target)
    assert target.read_bytes().startswith(b"".join(kept))
    found = records(target)
    assert sorted(int(r["custom_id"]) for r in found if not r["error"]) == list(range(80))
    assert [r["error"]["line"] for r in found if r["error"]] == [1, 82, 83]


@pytest.mark.full
def test_a_run_outlives_its_core(tiny, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(b"\n".join(request(str(i), prompt="a", max_tokens=40) for i in range(200)))
    with start(tiny, source, target, "--max-num-seqs=2") as process:
        wait_for_more(target, 0, process)
        for child in psutil.Process(process.pid).children():
            child.kill()
        process.communicate(timeout=120)
    assert (process.returncode, len(records(target))) == (0, 200)
    assert {record["error"] for record in records(target)} == {None}


@pytest.mark.parametrize("cut", [0, 1, 7, 20, 60, -1])
def test_a_half_written_line_goes_and_a_finished_run_needs_no_model(mixed, tmp_path, cut):
    source, finished, _ = mixed
    target, whole = tmp_path / "out.jsonl", finished.read_bytes()
    target.write_bytes(whole + whole.splitlines(keepends=True)[0][:cut])
    with pytest.raises(EngineError, match="line 3 of"):
        run_without_a_model(source, target)
    assert target.read_bytes() == whole


def test_an_output_that_is_not_this_runs_is_refused_and_left_alone(mixed, tmp_path):
    source, finished, _ = mixed
    edited, target, link = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "link"
    edited.write_bytes(source.read_bytes().replace(b"Hello", b"Hallo"))
    for given, content, *flags in [
        (edited, finished.read_bytes() + b'{"id"'),
        (source, finished.read_bytes(), "--served-model-name=other"),
        (source, source.read_bytes()),
        (source, b"notes with no newline"),
        (source, b'{"id":"batch_req_from_elsewhere","custom_id":"text"}'),
    ]:
        target.write_bytes(content)
        with pytest.raises(EngineError, match=r"line \d+ of .* is not a result of this input"):
            run_without_a_model(given, target, *flags)
        assert target.read_bytes() == content
    link.symlink_to(edited)
    with pytest.raises(EngineError, match="is the input"):
        run_without_a_model(edited, link)


def test_a_missing_file_is_named_before_the_model_loads(mixed, tmp_path):
    with pytest.raises(EngineError, match=r"absent\.jsonl: No such file"):
        run_without_a_model(tmp_path / "absent.jsonl", tmp_path / "out.jsonl")
    with pytest.raises(EngineError, match=r"absent/out\.jsonl: No such file"):
        run_without_a_model(mixed[0], tmp_path / "absent" / "out.jsonl")
    with pytest.raises(EngineError, match="not a regular file"):
        run_without_a_model(mixed[0], tmp_path)
    assert list(tmp_path.iterdir()) == []


def lines_of(folder, data):
    (folder / "in.jsonl").write_bytes(data)
    with (folder / "in.jsonl").open("rb") as file:
        return list(read_lines(file))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("\ufeff", "\r")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, bom, newline):
    first, second = '{"a": "é\u2028\x85😀"}', '{"b": "\u0a0a"}'
    text = newline.join([bom + first, "", " \t", bom + second])
    assert lines_of(tmp_path, text.encode(encoding)) == [(1, first.encode()), (4, second.encode())]


def test_damage_in_utf_16_spoils_only_its_own_line(tmp_path):
    data = '\ufeff"\ud800"\n"sound"\n"cut"'.encode("utf-16-le", "surrogatepass")[:-1]
    first, second, third = (line for _, line in lines_of(tmp_path, data))
    assert second == b'"sound"'
    for line in (first, third):
        with pytest.raises(UnicodeDecodeError):
            line.decode()


def test_a_retry_runs_only_the_lines_that_failed(tiny, mixed, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(mixed[0].read_bytes().replace(b'"model": "other"', b'"model": "m"'))
    target.write_bytes(mixed[1].read_bytes())
    good = [record for record in records(target) if not record["error"]]
    assert f"{len(good)} from earlier runs" in run(tiny, source, target, "--retry-failed")
    found = records(target)
    assert found[: len(good)] == good and len(found) == 41
    assert [r["error"] for r in found if r["custom_id"] == "model"] == [None]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
