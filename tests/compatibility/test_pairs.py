"""Every cell of the manual's table. Set PAIRS_SEED to try other cases than the usual ones."""

import asyncio
import dataclasses
import logging
import os
import re
import shutil
from itertools import takewhile
from operator import eq

import pytest
from msgspec.structs import replace

from engine import Engine, EngineError, InvalidRequest, SamplingParams, StructuredOutputs
from tests.compatibility import rules
from tests.compatibility.checkpoints import prompt_with
from tests.compatibility.covering import covering_cases
from tests.compatibility.rules import NAMES, features
from tests.kernels.operands import GPU
from tests.replicas.asking import as_answer, each, until
from tests.support.models import prompt
from tests.support.server import is_idle

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("cores_here", "cores", "ranks", "eager")]

PLAIN = {"device": "cpu", "dtype": "float32", "speculate": "off", "peer_transport": "socket"}
PLAIN |= {"host_cache": 0, "disk_cache": 0, "device_cache_tokens": 1024, "max_model_len": 128}
PLAIN |= {"max_num_seqs": 2, "max_num_batched_tokens": 128}
SETTINGS = {
    "transformers": {"model_impl": "transformers"},
    "int8": {"quantization": "int8"},
    "kv8": {"kv_cache_dtype": "int8"},
    "ngram": {"speculate": "ngram"},
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "cp": {"cp": 2},
    "sp": {"enable_sequence_parallel": True, "overlap_min_tokens": 8},
    "ep": {"enable_expert_parallel": True},
    "dpa": {"enable_dp_attention": True},
    "dp": {"dp": 2, "routing": "round-robin", "disable_peer_fetch": True},
    "pd": {"prefill_replicas": 1},
    "host": {"host_cache": "16MiB"},
    "peer": {"disable_peer_fetch": False},
    "reference": {"kernels": "reference"},
    "cuda": {"kernels": "cuda", "enforce_eager": True, "device": "cuda" if GPU else "cpu"},
}
LOGGED = {
    "transformers": "transformers'",
    "int8": "int8 weights",
    "kv8": "int8 KV",
    "diffusion": "by diffusion",
}
LOGGED |= {"tp": "tp 2|attend apart", "pp": "pp 2", "cp": "cp 2", "dpa": "attend apart"}
LOGGED |= {"cpu": "cpu kernels", "reference": "reference kernels"}
CHANGE_THE_ANSWER = rules.MODEL_TRAITS | features("int8 kv8 lora grammar")
CHANGE_ROUNDING = frozenset(["transformers", "tp", "pp", "cp", "sp", "ep", "dpa", "reference"])
BATCH_DEPENDENT = frozenset(["transformers", "reference"])
PATTERN = "[a-z]{2}-[0-9]{2}"


def open_engine(checkpoint, chosen, folder, **more):
    settings = dict(PLAIN)
    for name in filter(chosen.__contains__, SETTINGS):
        settings |= SETTINGS[name]
    if "lora" in chosen:
        settings["lora_modules"] = [f"tuned={checkpoint.adapter}"]
    if chosen & {"draft", "head"}:
        settings["speculate"] = checkpoint.draft_model if "draft" in chosen else checkpoint.head[0]
    if "disk" in chosen:
        settings |= {"disk_cache": "256MiB", "disk_cache_dir": folder / "disk"}
    if "remote" in chosen:
        (folder / "remote").mkdir(exist_ok=True)
        settings["remote_cache"] = (folder / "remote").as_uri()
    return Engine(checkpoint.path, **settings | more)


def main_request(chosen, seed=0, salt=None):
    """It has the case's image or clip, adapter and grammar all at once."""
    grammar = StructuredOutputs(regex=PATTERN) if "grammar" in chosen else None
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=0, ignore_eos=not grammar)
    adapter = "tuned" if "lora" in chosen else None
    params = replace(params, structured_outputs=grammar, adapter=adapter, cache_salt=salt)
    return prompt_with(chosen, seed), params


def side_request(checkpoint, chosen):
    """Plain text, sampled so that the case's drafter is often right although it is random."""
    params = SamplingParams(max_tokens=10, seed=1, logprobs=0, ignore_eos=True)
    if "draft" in chosen:
        params = replace(params, temperature=30)
    elif chosen & {"ngram", "head"}:
        params = replace(params, logit_bias={checkpoint.head[1]: 10})
    return prompt(9), params


async def ask(engine, request):
    async with asyncio.timeout(120):
        return as_answer(await engine.generate(*request))


def tolerance_of(chosen):
    """With quantization, a last bit may change how a key or an activation is rounded."""
    return 0.05 if chosen & {"int8", "kv8"} else 0.001


def near(answer, chosen, inexact):
    """What equals an answer with its tokens, and its bits unless a feature of `inexact` is on."""
    if not chosen & inexact:
        return answer
    logprobs = pytest.approx(answer.logprobs, abs=tolerance_of(chosen))
    return dataclasses.replace(answer, logprobs=logprobs)


def check_up_to_a_tie(ours, theirs, tolerance):
    """Greedy answers may part, but only at two tokens that are equally likely."""
    same = sum(takewhile(bool, map(eq, ours.tokens, theirs.tokens)))
    assert ours.logprobs[: same + 1] == pytest.approx(theirs.logprobs[: same + 1], abs=tolerance)


async def plain_answers(checkpoint, chosen, folder):
    """On one device, with no drafts, graphs or tiers. Each part of the request must matter."""
    kept = chosen & CHANGE_THE_ANSWER
    if chosen >= {"int8", "reference"}:  # the CPU kernels would round the activations too
        kept |= {"reference"}
    async with open_engine(checkpoint, kept, folder, enforce_eager=True) as e:
        main, side = await ask(e, main_request(chosen)), side_request(checkpoint, chosen)
        for name in chosen & {"lora", "grammar"}:
            assert await ask(e, main_request(chosen - {name})) != main
        if chosen & {"image", "audio"}:
            assert await ask(e, main_request(chosen, seed=1)) != main
        if "grammar" in chosen:
            assert re.fullmatch(PATTERN, (await e.generate(*main_request(chosen))).text)
        return main, await ask(e, side)


async def cold_answers(checkpoint, chosen, folder):
    """On the case's ranks and kernels. It leaves pages that only the disk or the store has."""
    kept = chosen & (CHANGE_THE_ANSWER | CHANGE_ROUNDING | {"disk", "remote"})
    async with open_engine(checkpoint, kept, folder, enforce_eager=True) as engine:
        if "remote" in chosen:
            main = await ask(engine, main_request(chosen, salt="remote"))
            await until(engine, is_idle)
            shutil.copytree(folder / "remote", folder / "saved")
            await engine.clear_cache()
        if "disk" in chosen or "remote" not in chosen:
            main = await ask(engine, main_request(chosen, salt="disk"))
        side = await ask(engine, side_request(checkpoint, chosen))
    if "remote" in chosen:
        shutil.rmtree(folder / "remote")
        (folder / "saved").rename(folder / "remote")
    return main, side


async def check_together(engine, checkpoint, chosen, main, side):
    """Each answer is the expected one, to the bit where that is promised. Returns the stats."""
    main, side = (near(one, chosen, BATCH_DEPENDENT) for one in (main, side))
    replicas = 2 if "dp" in chosen else 1
    assert await ask(engine, side_request(checkpoint, chosen)) == side
    accepted = (await until(engine, is_idle))["accepted_tokens"]  # before a grammar drafts any
    assert bool(accepted) == bool(chosen & {"ngram", "draft", "head"})
    requests = main_request(chosen), side_request(checkpoint, chosen)
    assert await asyncio.gather(*(ask(engine, one) for one in requests)) == [main, side]
    for _ in range(replicas):
        assert await ask(engine, main_request(chosen)) == main
    for name in sorted(chosen & {"disk", "remote"}):
        assert await ask(engine, main_request(chosen, salt=name)) == main
    if "host" in chosen:
        await until(engine, is_idle)
        await engine.sleep()  # which empties the device
        await engine.wake()
        assert await ask(engine, main_request(chosen)) == main
    return await until(engine, is_idle)


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", covering_cases(int(os.getenv("PAIRS_SEED", "0"))), ids=str)


async def test_features_work_together(case, checkpoints, tmp_path, caplog):
    checkpoint, chosen = checkpoints(case.checkpoint), case.features
    plain = expected = await plain_answers(checkpoint, chosen, tmp_path)
    if chosen & (CHANGE_ROUNDING | {"disk", "remote"}):
        expected = await cold_answers(checkpoint, chosen, tmp_path)
    if chosen & {"int8", "kv8"} and chosen & CHANGE_ROUNDING:  # enough to move a draw, or a tie
        check_up_to_a_tie(expected[0], plain[0], tolerance_of(chosen))
    else:
        assert list(expected) == [near(one, chosen, CHANGE_ROUNDING) for one in plain]

    caplog.set_level(logging.INFO, "kvtier")
    async with open_engine(checkpoint, chosen, tmp_path) as engine:
        stats = await check_together(engine, checkpoint, chosen, *expected)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    for name, words in LOGGED.items():
        assert bool(re.search(words, caplog.text)) == (name in chosen), name
    for name in chosen & {"host", "disk", "remote"}:
        assert stats["cached_tokens_by_tier"][name], name
    if "pd" in chosen:  # what was computed for a request is no hit
        assert stats["peer"]["loaded_pages"]
    elif "peer" in chosen:
        assert stats["cached_tokens_by_tier"]["peer"]
    if "ep" in chosen:
        assert all(all(layer["tokens_by_rank"]) for layer in stats["experts"].values())
    if "dp" in chosen:
        assert all(each(stats, "computed_tokens"))


@pytest.mark.parametrize(("name", "more"), rules.CUDA_CASES.items())
async def test_the_cuda_kernels_agree_with_the_reference(name, more, checkpoints, tmp_path, caplog):
    chosen, answers = features(f"{rules.CHECKPOINTS[name]} {more}"), []
    text, params = main_request(chosen)
    caplog.set_level(logging.INFO, "kvtier")
    for kernels in ("reference", "cuda"):
        async with open_engine(checkpoints(name), chosen, tmp_path, **SETTINGS[kernels]) as engine:
            answers.append(await ask(engine, (text, replace(params, max_tokens=2))))
        assert f"{kernels} kernels" in caplog.text
    assert answers[1] == near(answers[0], chosen | {"cuda"}, {"cuda"})


REFUSED = [*rules.pairs(rules.AT_START, rules.PER_REQUEST)]


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
async def test_a_refusal_names_both_features(pair, checkpoints, tmp_path):
    chosen = features(pair)
    names = rules.checkpoints_with(chosen) or ["gguf llama"]  # whose files have no tower
    name = min(names, key=lambda name: len(rules.CHECKPOINTS[name].split()) + ("moe" in name))
    if rules.outcome(*pair) == rules.AT_START:
        with pytest.raises(EngineError) as refusal:
            async with open_engine(checkpoints(name), chosen, tmp_path):
                pass
    else:
        async with open_engine(checkpoints(name), chosen, tmp_path) as engine:
            with pytest.raises(InvalidRequest) as refusal:
                await ask(engine, main_request(chosen))
            assert (await ask(engine, main_request(set()))).tokens
    for feature in pair:
        assert re.search(NAMES[feature].named, str(refusal.value).replace(str(tmp_path), ""))
