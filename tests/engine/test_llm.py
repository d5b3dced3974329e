"""The synchronous class, from inside a running event loop, as in a notebook."""

import subprocess
import sys

import pytest

from engine import LLM, Chat, EngineError, InvalidRequest, SamplingParams, Unavailable
from tiers.disk import maintenance

HELLO = [{"role": "user", "content": "Hello"}]


def short(count=3, **more):
    return SamplingParams(max_tokens=count, ignore_eos=True, **more)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, device="cpu", disk_cache=0, max_num_seqs=2, max_queued=2, seed=5) as opened:
        yield opened
    with pytest.raises(Unavailable, match="closed"):
        opened.generate("a")


async def test_more_prompts_than_the_queue_holds_come_back_in_order(llm, capsys, monkeypatch):
    llm.generate("Hi", short())
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    replies = llm.generate(["a"] * 12, [short(count) for count in range(1, 13)])
    assert [len(reply.token_ids) for reply in replies] == list(range(1, 13))
    assert "12/12" in capsys.readouterr().err


def test_one_prompt_of_any_kind_is_a_list_of_one(llm):
    for prompt in ("text", [1, 2], HELLO, Chat(messages=HELLO)):
        assert len(llm.generate(prompt, short(), use_tqdm=False)) == 1
    first, second = llm.chat([HELLO, Chat(messages=HELLO)], short(temperature=0))
    assert first.token_ids == second.token_ids
    assert [len(choices) for choices in llm.generate_all(["a", "b"], short(n=2))] == [2, 2]
    assert [len(vector) for vector in llm.embed(["a", [1, 2]])] == [64, 64]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("generate", (5,), "not int"),
        ("generate", ({"prompt": "a"},), "not dict"),
        ("generate", ("a", {"max_tokens": 1}), "must be SamplingParams"),
        ("generate", (["a", "b"], [short()]), "2 prompts and 1 params"),
        ("generate", (["a", None], short()), "prompt 1: a prompt is"),
        ("chat", ("Hello",), "not str"),
    ],
)
def test_a_wrong_argument_is_named(llm, method, arguments, cause):
    with pytest.raises(InvalidRequest, match=cause):
        getattr(llm, method)(*arguments)


def test_a_model_that_cannot_load_raises_from_the_constructor():
    with pytest.raises(EngineError, match="no model folder"):
        LLM("/no/such/model")


SCRIPT = """
import multiprocessing, sys
from engine import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu", disk_cache_dir=sys.argv[2], device_cache_tokens=256)
fork = multiprocessing.get_context("fork").Process()
fork.start()
fork.join()
llm.generate(list(range(1, 66)), SamplingParams(max_tokens=1))
"""


@pytest.mark.full
def test_a_script_that_forks_and_never_closes_exits_with_its_pages_on_disk(tiny, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tiny, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert maintenance.stats(tmp_path)["pages"] == 4
