"""`python -m engine`, as a user runs it."""

import re
import socket
import subprocess
import sys

import openai
import psutil
import pytest

from engine import EngineError
from engine.config import make_config
from engine.frontend.preprocessor import load_text_assets
from server.cli import make_parser
from server.cli.flags import engine_config
from tests.support.http import answer, client, serve, serve_here
from tests.support.models import DISTILGPT2, smollm


def run(*arguments, **options):
    command = [sys.executable, "-m", "engine", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def failure(*arguments):
    result = run(*arguments)
    assert result.returncode != 0
    (line,) = (line for line in result.stderr.splitlines() if " INFO Loading " not in line)
    return line


@pytest.mark.full
def test_distilgpt2_answers_from_disk_after_a_restart(tmp_path):
    text = "The ferry leaves at nine, unless the river is high or frozen. " * 3 + "The ferry"
    answers = []
    for hash_seed in "12":
        with serve(
            DISTILGPT2, env={"PYTHONHASHSEED": hash_seed}, disk_cache_dir=tmp_path
        ) as server:
            answers.append(answer(server, text, 3, temperature=0))
            assert "%|" not in server.log  # progress bars are for terminals
            assert server.stop() == 0
    cold, warm = answers
    assert "".join(cold.tokens) == "".join(warm.tokens) == " leaves at nine"
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=1e-3)
    assert (cold.cached, warm.cached) == ({}, {"disk": 32})


@pytest.mark.full
def test_smollm_answers_from_disk_after_a_restart(tmp_path):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    replies = []
    for hash_seed in "12":
        env = {"PYTHONHASHSEED": hash_seed}
        with serve(smollm(), env=env, disk_cache_dir=tmp_path, host_cache="64MiB") as server:
            with client(server) as api:
                replies.append(
                    api.chat.completions.create(
                        model="m", messages=question, temperature=0, logprobs=True
                    )
                )
            assert re.search("host tier: .* on .*pages", server.log)
            assert server.stop() == 0
    cold, warm = replies
    assert "Paris" in cold.choices[0].message.content
    assert cold.choices[0].finish_reason == "stop"
    assert warm.choices == cold.choices
    assert warm.usage.prompt_tokens_details.cached_tokens_by_tier == {
        "device": 0,
        "host": 0,
        "disk": 32,
    }


def test_a_mistake_that_the_core_finds_is_one_clear_line(tmp_path):
    assert "config.json" in failure("serve", tmp_path, "--port=0")


@pytest.mark.full
def test_other_mistakes_are_one_clear_line(tiny, tmp_path):
    assert "no model folder at '/no/such/model'" in failure("serve", "/no/such/model", "--port=0")
    assert "host_cache" in failure("serve", tiny, "--host-cache", "big")
    assert "--page-size" in failure("serve", tiny, "--page-size", "7")
    assert "no disk cache" in failure("cache", "stats", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure("serve", tiny, "--port", port)


def test_flags_take_dashes_or_underscores():
    words = ["serve", "a_b", "--max_model_len=9", "--disk-cache", "1KiB", "--enforce_eager"]
    config = engine_config(make_parser().parse_args(words))
    assert (config.model, config.max_model_len, config.disk_bytes) == ("a_b", 9, 1024)
    assert config.enforce_eager


def test_a_list_flag_that_is_given_twice_keeps_both():
    words = ["serve", "m", "--lora-modules", "a=1", "b=2", "--lora-modules=c=3"]
    assert engine_config(make_parser().parse_args(words)).lora_modules == ["a=1", "b=2", "c=3"]


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        ("serve", "allowed_origins", "https://app.example/"),
        ("serve", "allowed_origins", "app.example"),
        ("serve", "allowed_origins", "https://*.example"),
        ("serve", "port", "70000"),
        ("serve", "device", "gpu"),
        ("serve", "lora_modules", "./sql-lora"),
        *(("serve", flag, "") for flag in ("host", "api_key", "disk_cache_dir", "replica_group")),
        ("serve", "eplb_config", '{"window_size": 1}'),
        ("chat", "temperature", "-1"),
    ],
)
def test_a_bad_setting_is_named_before_the_model_is_looked_for(command, flag, value):
    arguments = make_parser().parse_args([command, "/no/such/model", f"--{flag}={value}"])
    with pytest.raises(EngineError, match=f"^bad setting: {flag}: "):
        arguments.run(arguments)


def test_the_cache_command_takes_one_folder(capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args(["cache", "clear", "one", "--disk-cache-dir=other"])
    assert "not allowed with" in capsys.readouterr().err
    arguments = make_parser().parse_args(["cache", "stats", ""])
    with pytest.raises(EngineError, match="name is empty"):
        arguments.run(arguments)


@pytest.mark.parametrize("command", ["", "serve", "chat", "batch", "cache", "cache verify"])
def test_help_opens_with_one_line_of_usage_and_fits_80_columns(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        make_parser().parse_args([*command.split(), "--help"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith(f"usage: kvtier {command}") and not lines[1]
    assert max(map(len, lines)) <= 80


def test_chat_reuses_its_history_and_outlives_a_refusal(tiny):
    lines = "Tell me about page tables.\r\n\n" + "x" * 2000 + "\nGo on.\n"
    result = run("chat", tiny, "--disk-cache=0", "--max-tokens=5", input=lines)
    assert result.returncode == 0
    notes = [line for line in result.stderr.splitlines() if line.startswith(("[", "error"))]
    assert len(notes) == 3
    assert "too long" in notes[1]
    assert "from device" in notes[2]


def test_random_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    with serve_here(tmp_path, load_format="dummy") as server:
        assert len(answer(server, [1, 2, 3]).logprobs) == 8
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            answer(server, "text")


def test_a_chat_template_is_not_dropped_for_lack_of_a_tokenizer(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    config = make_config(model=tmp_path, load_format="dummy", chat_template="{{ messages }}")
    with pytest.raises(EngineError, match="has no tokenizer"):
        load_text_assets(config, tmp_path)


@pytest.mark.full
def test_the_core_ends_when_the_front_is_killed(tiny):
    with serve(tiny) as server:
        frontend, core = server.processes
        frontend.kill()
        psutil.wait_procs([core], timeout=10)
        assert not core.is_running() or core.status() == psutil.STATUS_ZOMBIE
