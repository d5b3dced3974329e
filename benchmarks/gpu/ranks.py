"""One model over every GPU, in each way to split it, checked and timed against one GPU."""

import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.checks import PROJECT
from benchmarks.gpu.served import OneServerAtATime
from benchmarks.gpu.setup import Setup
from benchmarks.load import complete, decode_rate, random_prompt
from tests.replicas.calls import post
from tests.support.server import Server

_ONE_RANK_SECONDS = 100
_MAX_LOGPROB_ERROR = 0.1  # 16-bit sums round differently in each split

Reply = list[tuple[int, float]]
"""Each token, and its logprob."""


class Measured(NamedTuple):
    replies: list[Reply]
    speeds: dict[str, float]


def layouts(count: int) -> dict[str, dict[str, Any]]:
    """The flags of each way to use so many devices."""
    if count < 2:
        return {}
    tp, cp = {"tp": count}, math.gcd(count, 16)
    dp = tp | {"enable_dp_attention": True}
    return {
        "tp": tp,
        "pp": {"pp": count},
        **({"cp": tp | {"cp": cp}} if cp > 1 else {}),
        "sequence parallel": tp | {"enable_sequence_parallel": True},
        "dp attention": dp,
        "dp attention with microbatches": dp | {"enable_microbatch": True},
    }


def logprob_error(found: list[Reply], expected: list[Reply]) -> float:
    """The median, up to the token at which two replies part. That token counts as infinite."""
    errors = []
    for pair in zip(found, expected, strict=True):
        for (token, logprob), (wanted, wanted_logprob) in zip(*pair, strict=True):
            errors.append(abs(logprob - wanted_logprob) if token == wanted else math.inf)
            if token != wanted:
                break
    return statistics.median(errors)


class Split:
    """All layouts serve one mixture of experts, so that they share the run on one device."""

    def __init__(self, setup: Setup, count: int, scratch: Path, servers: OneServerAtATime) -> None:
        self._setup, self._servers, self._layouts = setup, servers, layouts(count)
        (folder := scratch / "split").mkdir()
        layers = count * math.ceil(setup.layers / 4 / count)
        self._folder = replace(setup, layers=layers, inner=setup.inner // 4).write_model(folder)
        config = json.loads((folder / "config.json").read_text())
        config |= {"num_local_experts": max(8, count), "num_experts_per_tok": 2}
        (folder / "config.json").write_text(json.dumps(config | {"model_type": "mixtral"}))
        self._prompts = [self._fresh(200) for _ in range(8)]  # long enough for the overlaps
        self._measured = cache(self._measure)

    def error(self, layout: str) -> float:
        expected = self._measured("").replies
        error = logprob_error(self._measured(layout).replies, expected)
        if not error <= _MAX_LOGPROB_ERROR:
            raise RuntimeError(f"its logprobs are {error:.3g} from those of one device")
        return error

    def speedup(self, layout: str, work: str) -> float:
        alone = self._measured("").speeds[work]
        return self._measured(layout).speeds[work] / alone

    def _measure(self, layout: str) -> Measured:
        s, server = self._setup, self._servers.get(("split", layout), partial(self._serve, layout))
        replies, tokens = [_reply(server, each) for each in self._prompts], min(s.reply, s.prompt)
        rates = [decode_rate(server.url, self._fresh(16), tokens) for _ in range(3)]
        prefills = [complete(server.url, [self._fresh(s.prompt)], 1)[0].first for _ in range(3)]
        crowds = [[self._fresh(s.context) for _ in range(s.streams)] for _ in range(2)]
        seconds = [max(run.last for run in complete(server.url, each, tokens)) for each in crowds]
        speeds = {"one stream": statistics.median(rates), "prefill": 1 / min(prefills)}
        return Measured(replies, speeds | {"many streams": 1 / min(seconds)})

    def _serve(self, layout: str) -> Server:
        s = self._setup
        settings = {"device": s.device, "load_format": "dummy", "max_num_seqs": s.streams}
        settings |= {"host_cache": 0, "disk_cache": 0, "max_model_len": 4 * s.prompt}
        return Server(self._folder, None, **settings | self._layouts.get(layout, {}))

    def _fresh(self, length: int) -> list[int]:
        return random_prompt(length, self._setup.vocabulary)


def _reply(server: Server, prompt: list[int]) -> Reply:
    params = {"max_tokens": 16, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with post(server, "/native/generate", prompt=prompt, params=params) as lines:
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return [(entry["token_id"], entry["logprob"]) for each in events for entry in each["logprobs"]]


def rows(
    setup: Setup, scratch: Path, servers: OneServerAtATime
) -> Iterator[tuple[str, str, Callable[[], float]]]:
    @cache
    def one_rank() -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "benchmarks.gpu.one_rank", setup.device]
        return subprocess.run(
            command, cwd=PROJECT, stdout=subprocess.PIPE, text=True, timeout=_ONE_RANK_SECONDS
        )

    def figure(name: str) -> float:
        one_rank().check_returncode()
        return json.loads(one_rank().stdout.splitlines()[-1])[name]

    yield "ranks: 1, collectives", "checks passed", partial(figure, "collectives")
    yield "ranks: 1, in a model's graphs", "tokens unchanged", partial(figure, "tokens")
    yield "ranks: 1, a collective in a step", "microseconds", partial(figure, "microseconds")
    count = torch.cuda.device_count() if setup.device == "cuda" else 2
    split = Split(setup, count, scratch, servers)
    for layout in layouts(count):
        name = f"ranks: {count}, {layout}"
        yield f"{name}, logprobs", "from one device's", partial(split.error, layout)
        for work in ("one stream", "prefill", "many streams"):
            yield f"{name}, {work}", "x one device", partial(split.speedup, layout, work)
