"""A launch script and a client that were written for vLLM or llama.cpp."""

import json
import re
import socket
import ssl
import subprocess
import sys
import urllib.request
from importlib.metadata import version

import pytest
import trustme

from engine import EngineError
from engine.frontend.infill import infill_end_tokens, infill_prompt
from engine.frontend.tokenizer import Tokenizer
from server.cli import make_parser
from server.cli.flags import engine_config
from tests.support.http import client, serve_here
from tests.support.models import byte_tokenizer
from tests.support.server import free_port

HELLO = [{"role": "user", "content": "Hello"}]


def parse(line):
    return make_parser().parse_args(line.split())


@pytest.fixture(scope="module")
def server(tiny):
    with serve_here(tiny, served_model_name=["m", "other"], seed=1, log_requests=True) as running:
        yield running


@pytest.fixture
def api(server):
    with client(server) as opened:
        yield opened


def test_a_launch_script_means_the_same_here(caplog):
    caplog.set_level("INFO", "kvtier")
    config = engine_config(
        parse(
            "serve --model org/name --tensor_parallel_size=2 -pp 3 -dp 4 --block-size 32 "
            "--max-model-len 32k --max-num-batched-tokens 8K --dtype half --swap-space 4 "
            "--kv-cache-dtype=fp8_e4m3 -q awq_marlin --host-cache 10G --enable-prefix-caching"
        )
    )
    assert (config.model, config.tp, config.pp, config.dp) == ("org/name", 2, 3, 4)
    assert (config.page_size, config.max_model_len) == (32, 32_000)
    assert (config.max_num_batched_tokens, config.host_cache) == (8192, 10 << 30)
    assert (config.dtype, config.kv_cache_dtype, config.quantization) == ("float16", "fp8", "awq")
    (line,) = caplog.messages
    assert "--enable-prefix-caching (always on)" in line and "--swap-space" in line


def test_a_speculative_config_names_the_drafter():
    def drafter(**fields):
        words = ["serve", "M", f"--speculative_config={json.dumps(fields)}"]
        config = engine_config(make_parser().parse_args(words))
        return config.speculate, config.speculate_quantization

    assert drafter(method="ngram", num_speculative_tokens=5, prompt_lookup_max=4) == ("ngram", None)
    assert drafter(method="qwen3_next_mtp") == ("mtp", None)
    assert drafter(method="eagle3", model="org/head", quantization="fp8") == ("org/head", "fp8")
    for fields, said in [
        ({"method": "medusa", "model": "M"}, "'medusa' is not supported"),
        ({"method": "eagle3"}, "needs a model"),
        ({"model": "M", "revision": "v2"}, "revision is not supported"),
        ({"method": "mtp", "quantization": "fp8"}, "needs speculate to name a model"),
    ]:
        with pytest.raises(EngineError, match=said):
            drafter(**fields)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("batch M in -o out", None),
        ("batch M -o out in", None),
        ("batch -i in -o out --model M", None),
        ("batch -i in M -o out --served-model-name a b", ["a", "b"]),
        ("batch -o out --served-model-name a M in", ["a"]),
    ],
)
def test_the_model_and_the_input_may_stand_anywhere(line, names):
    arguments = parse(line)
    assert (arguments.model, arguments.input, arguments.served_model_name) == ("M", "in", names)


def test_the_command_line_outranks_a_config_file(tmp_path):
    path = tmp_path / "config.yaml"
    lines = [
        "model: from/file",
        "tensor-parallel-size: 2",
        "max_model_len: 4K",
        "speculate: off",
        "enforce-eager: true",
        "trust-remote-code: false",
        "served-model-name: [a, b]",
        "hf-overrides: {rope_theta: 5}",
    ]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    arguments = parse(f"serve --tp 4 --config {path}")
    config = engine_config(arguments)
    assert (config.model, config.tp, config.max_model_len) == ("from/file", 4, 4096)
    assert (config.speculate, config.enforce_eager) == ("off", True)
    assert not config.trust_remote_code
    assert (arguments.served_model_name, config.hf_overrides) == (["a", "b"], {"rope_theta": 5})
    assert parse(f"serve M --config={path}").model == "M"
    path.write_text("- a list")
    with pytest.raises(EngineError, match="Expected `object`"):
        parse(f"serve --config {path}")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("serve M --max-model-lenght 5", "did you mean --max-model-len?"),
        ("serve M --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("serve", "required: MODEL"),
        ("serve M N", "unrecognized arguments: N"),
        ("--version", version("kvtier")),
    ],
)
def test_a_mistake_is_named(line, said, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert said in "".join(capsys.readouterr())


def test_every_name_is_served_and_requests_are_logged_without_their_text(server, api):
    assert [card.id for card in api.models.list()] == ["m", "other"]
    assert api.completions.create(model="other", prompt="hush", max_tokens=1).model == "m"
    with urllib.request.urlopen(f"{server.url}/version") as reply:
        assert json.load(reply) == {"version": version("kvtier")}
    assert "POST /v1/completions 200 in" in server.log and "hush" not in server.log


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "ab+c"}, "ab+c?"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_json": {"enum": [12, True]}}, "12|true"),
        ({"json_schema": {"const": "a"}, "grammar": ""}, '"a"'),
        ({"allowed_token_ids": [64, 65], "n_predict": 30}, "[ab]{30}"),
        ({"allowed_token_ids": [64, 65], "bad_words": ["ab"], "n_predict": 30}, "b*a+"),
        ({"guided_regex": "[ab]{40}", "max_tokens": -1, "repeat_penalty": 1.1}, "[ab]{40}"),
    ],
)
def test_fields_that_change_the_answer_are_honoured(api, fields, pattern):
    reply = api.completions.create(model="m", prompt="a", temperature=5, extra_body=fields)
    assert re.fullmatch(pattern, reply.choices[0].text)


def test_functions_are_answered_with_a_function_call(api):
    ask = {"model": "m", "messages": HELLO, "functions": [{"name": "now"}]}
    (choice,) = api.chat.completions.create(**ask, function_call={"name": "now"}).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (choice.message.function_call.name, choice.message.function_call.arguments[0]) == (
        "now",
        "{",
    )


def test_a_suffix_goes_between_the_models_own_tokens(tmp_path):
    backend = byte_tokenizer()
    backend.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"], True)
    backend.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert infill_prompt(tokenizer, "a", "c") == "<fim_prefix>a<fim_suffix>c<fim_middle>"
    assert tokenizer.decode(infill_end_tokens(tokenizer)) == "<file_sep>"


def test_tls_serves_others_while_one_client_never_shakes_hands(tiny, tmp_path):
    authority, port, pem = trustme.CA(), free_port(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context := ssl.create_default_context())
    flags = [f"--port={port}", f"--ssl-certfile={pem}", "--disk-cache=0", "--device=cpu"]
    command = [sys.executable, "-m", "engine", "serve", tiny, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("https://" in line for line in process.stderr)
            with socket.create_connection(("127.0.0.1", port)):
                url = f"https://127.0.0.1:{port}/health"
                assert urllib.request.urlopen(url, context=context, timeout=20).status == 200
        finally:
            process.terminate()
