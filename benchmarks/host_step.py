"""The host's share of a step, with a model that does nothing.

The real scheduler, speculator and staging run with a GPU's limits, and no kernel is launched.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch

from benchmarks.comparison import Row, show
from engine.config import make_config
from engine.ipc.mailbox import Handler
from engine.protocol import messages as m
from engine.protocol.core_request import CoreRequest, LogitsParams
from engine.scheduler.prefix_cache import PrefixCache
from engine.scheduler.scheduler import Scheduler
from engine.worker.devices.cpu import CpuDevice
from engine.worker.devices.cuda import CudaDevice
from engine.worker.spec_decode.speculator import SpeculatorBase
from engine.worker.startup import load
from engine.worker.step import Step
from engine_kernels.cpu import CpuOps
from tiers.pages import TIERS

PAGE, VOCABULARY = 16, 4096
TINY = {"model_type": "llama", "vocab_size": VOCABULARY, "max_position_embeddings": 1 << 17}
TINY |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 1}
PENALIZED = LogitsParams(frequency_penalty=0.5, repetition_penalty=1.1, min_tokens=4)


class LikeAGpu(CpuDevice):
    default_max_sequences = CudaDevice.default_max_sequences
    default_max_tokens = CudaDevice.default_max_tokens
    overlaps_drafts = True


class Host:
    """One core's loop, with two steps in flight. Every sampled token is 0."""

    def __init__(self, folder: Path, tokens: int) -> None:
        config = make_config(model=str(folder), load_format="dummy", device_cache_tokens=tokens)
        config = msgspec.structs.replace(config, disk_cache=0)
        loaded = load(config, folder, LikeAGpu(CpuOps(torch.device("cpu"), torch.float16)))
        self._runner, self._speculator = loaded.runner, loaded.speculator or SpeculatorBase()
        self.to_tiers: list[m.ToTiers] = []
        capacities = dict.fromkeys(TIERS, tokens // PAGE)
        cache = PrefixCache(b"", PAGE, 1, capacities, Handler(self.to_tiers.append))
        self.scheduler = Scheduler(cache, loaded.limits.max_sequences, loaded.limits.max_tokens)
        self.seconds = defaultdict[str, list[float]](list)
        self._in_flight = deque[Step]()

    def submit(self, submit: m.Submit) -> None:
        self.scheduler.add_request(submit)
        self._speculator.add_request(submit)

    async def step(self) -> m.StepPlan | None:
        self.answer_for_tiers()
        with self._timing("schedule"):
            plan = self.scheduler.schedule()
        with self._timing("stage"):
            if plan:
                self._runner.requests.update(plan)
                staged = self._runner.stage(plan, await self._speculator.draft(plan, None))
                self._speculator.launched(staged)
                self._in_flight.append(staged)
        with self._timing("commit"):
            if len(self._in_flight) > bool(plan):
                result = (step := self._in_flight.popleft()).finish(0.005)
                self._speculator.observe(step, result)
                self.scheduler.update_from_output(result)
        return plan

    def answer_for_tiers(self) -> None:
        for message in self.to_tiers:
            if isinstance(message, m.Fetch):
                self.scheduler.on_fetched(m.Fetched(message.request_id, [], None))
            elif isinstance(message, m.Store | m.Touch):
                self.scheduler.cache.connector.on_stored([p.device_page for p in message.pages])
        self.to_tiers.clear()

    @contextmanager
    def _timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part].append(time.perf_counter() - started)


async def measure(folder: Path, context: int, options: argparse.Namespace, kind: str) -> Row:
    dice, count = random.Random(0), options.requests
    host = Host(folder, count * (context + 4096))
    shared = dice.choices(range(VOCABULARY), k=context // 2 * (kind == "one system prompt"))
    params = PENALIZED if kind == "penalties" else None
    for number in range(count):  # of uneven lengths, so that some pages fill in every step
        own = dice.choices(range(VOCABULARY), k=context - len(shared) + number % PAGE)
        request = CoreRequest(max_tokens=4000, end_tokens=[1], seed=number, logits_params=params)
        host.submit(m.Submit(number, shared + own, request))
    while not (plan := await host.step()) or len(plan.decodes) < count:
        pass
    await host.step()
    host.seconds.clear()
    sizes = [len(msgspec.msgpack.encode(await host.step())) for _ in range(options.steps)]
    parts = {name: 1000 * statistics.median(each) for name, each in host.seconds.items()}
    total = 1000 * statistics.median(map(sum, zip(*host.seconds.values(), strict=True)))
    name = f"{count} decodes at {context}, {kind}"
    return {
        "workload": name,
        "unit": "ms",
        "total": total,
        **parts,
        "plan_bytes": statistics.mean(sizes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_step", description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[2048, 8192, 32768])
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--steps", type=int, default=320)
    parser.add_argument("--json", action="store_true", help="print each row as JSON")
    options = parser.parse_args()
    cases = [(context, "plain") for context in options.contexts]
    cases += [(options.contexts[0], kind) for kind in ("penalties", "one system prompt")]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).joinpath("config.json").write_text(json.dumps(TINY))
        rows = (asyncio.run(measure(folder, context, options, kind)) for context, kind in cases)
        show(rows, options.json)


if __name__ == "__main__":
    main()
