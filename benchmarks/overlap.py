"""How much of a delay between two ranks each kind of overlap hides.

Every collective is made to sleep, as a slow link would hold it up. For the spare pipeline stage,
the delay is on the way back from the last stage. The same work is timed with and without the delay,
in turns, and the hidden share is the part of the delay that did not make it longer. Each layout
also runs without its overlap, which should hide nothing. The ranks are processes of one thread, so
two idle cores are needed. The models have random weights.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import uvloop

from benchmarks.comparison import Row, show
from benchmarks.load import random_prompt
from benchmarks.slow_rank import DELAY_FILE, delayed_call, shared_delay
from engine.core.ranks import leader
from engine.distributed.collectives import ProcessGroup
from engine.distributed.relay import Relay
from engine.ipc.child import Child
from engine.protocol import messages as m
from tests.support.core import Core, open_core

VOCABULARY = 1024


class Case(NamedTuple):
    model: dict[str, Any]
    layout: dict[str, Any]
    overlap: dict[str, Any]
    requests: int
    prompt: int
    reply: int
    delay_share: float
    """All the delays together, over the time without them. Only compute can hide a delay."""


LLAMA = {"model_type": "llama"}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
TP, DP = {"tp": 2}, {"tp": 2, "enable_dp_attention": True}
CASES = {
    "sequence-parallel": Case(LLAMA, TP, {"enable_sequence_parallel": True}, 1, 512, 1, 0.2),
    "microbatch": Case(MIXTRAL, DP, {"enable_microbatch": True}, 2, 256, 1, 0.3),
    "buffer-stage": Case(LLAMA, {"pp": 2}, {"pp_buffer_stages": 1}, 24, 1, 16, 0.2),
}


class Link(NamedTuple):
    delay: np.ndarray
    """Set its one value to the seconds by which to delay."""
    waits: list[float]
    """Each delay that one request has been through."""


def delayed_results(link: Link, batches: int) -> Callable[..., None]:
    """A stand-in for `Relay.on_message`. A request is in one of every so many `batches`."""
    on_message, count = Relay.on_message, 0

    def delayed(relay: Relay, rank: int, reply: Any) -> None:
        nonlocal count
        if rank == 0 or not isinstance(reply, m.StepResult):
            return on_message(relay, rank, reply)
        if (count := count + 1) % batches == 0:
            link.waits.append(float(link.delay[0]))
        asyncio.get_running_loop().call_later(link.delay[0], on_message, relay, rank, reply)
        return None

    return delayed


async def spawn_slow_rank(_: str, *rest: Any) -> Child:
    return await Child.spawn("benchmarks.slow_rank", *rest)


@asynccontextmanager
async def serving(
    model: dict[str, Any], layout: dict[str, Any]
) -> AsyncIterator[tuple[Core, Link]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps(model))
        (folder / "delay").write_bytes(bytes(8))
        variables = {DELAY_FILE: str(folder / "delay"), "OMP_NUM_THREADS": "2"}
        stack.enter_context(patch.dict(os.environ, variables))
        torch.set_num_threads(2)  # which the two ranks divide
        link = Link(shared_delay(), [])
        if "pp" in layout:
            batches = layout["pp"] + layout.get("pp_buffer_stages", 0)
            stack.enter_context(patch.object(Relay, "on_message", delayed_results(link, batches)))
        else:
            stack.enter_context(patch.object(ProcessGroup, "_call", delayed_call(link.waits)))
            stack.enter_context(
                patch.object(leader, "Child", SimpleNamespace(spawn=spawn_slow_rank))
            )
        async with open_core(folder, load_format="dummy", dtype="bfloat16", **layout) as core:
            yield core, link


async def measure(name: str, overlaps: bool, options: argparse.Namespace) -> Row:
    case, width = CASES[name], options.width
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": options.layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64}
    model = case.model | sizes | heads | {"vocab_size": VOCABULARY}
    async with serving(model, case.layout | (case.overlap if overlaps else {})) as (core, link):

        async def run(delay: float) -> float:
            link.delay[0] = delay
            link.waits.clear()
            prompts = [random_prompt(case.prompt, VOCABULARY) for _ in range(case.requests)]
            started = time.perf_counter()
            await asyncio.gather(*(core.generate(each, case.reply) for each in prompts))
            return time.perf_counter() - started

        delay = case.delay_share * min([await run(0) for _ in range(3)]) / len(link.waits)
        plain, added, delays = [], [], []
        for _ in range(options.rounds):
            plain.append(await run(0))
            added.append(await run(delay) - plain[-1])
            delays.append(sum(link.waits))
        link.delay[0] = 0
    shares = sorted(1 - more / total for more, total in zip(added, delays, strict=True))
    return {
        "workload": name if overlaps else f"{name}, turned off",
        "unit": "share of the delay that is hidden",
        "ms_without_delay": 1000 * median(plain),
        "ms_of_one_delay": 1000 * delay,
        "ms_of_all_delays": 1000 * median(delays),
        "ms_added": 1000 * median(added),
        "hidden_share": median(shares),
        "lower_quartile": shares[len(shares) // 4],
        "upper_quartile": shares[-1 - len(shares) // 4],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 128")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--only", choices=list(CASES))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for name in [options.only] if options.only else CASES:
        show([uvloop.run(measure(name, on, options)) for on in (True, False)], options.json)


if __name__ == "__main__":
    main()
