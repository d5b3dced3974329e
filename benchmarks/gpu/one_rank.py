"""The engine's collectives in a group of one rank: NCCL on a GPU, and gloo in a rehearsal.

A server on one device makes no collective, so this is how a single GPU runs that code. It is a
process of its own, since a collective that fails may hang or abort. It prints its figures as JSON.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.gpu.setup import LLAMA_8B, TOY, Setup
from benchmarks.load import random_prompt
from engine.config import make_config
from engine.distributed import collectives
from engine.distributed.collectives import LOOPBACK, ProcessGroup, RelayedStore, Rendezvous
from engine.distributed.transfers import TransferStream
from engine.models.shard import UNSHARDED, Part, TokenRows
from engine.worker.devices.device import Device
from engine.worker.devices.selection import open_device
from tests.support.core import Answer, open_core

_LAYERS, _TOKENS = 4, 64


class GroupOfOne(ProcessGroup):
    """Connects although it is alone, and makes the calls of a group of GPUs."""

    def __init__(self, device: torch.device) -> None:
        store = RelayedStore(lambda *_: None)
        super().__init__(Rendezvous(store, 0, LOOPBACK), "alone", [0], device)
        connect = collectives._gloo if self._on_cpu else collectives._nccl
        self._backend = connect(torch.distributed.PrefixStore("alone", store), 0, 1, LOOPBACK)
        self._on_cpu = False


def check_collectives(device: Device, group: GroupOfOne) -> int:
    """Each on the compute stream and beside it, eagerly and replayed. Returns how many passed."""
    ops, passed = device.ops, 0
    transfers = TransferStream(ops)
    x, y = torch.zeros(2, 16, 4096, dtype=ops.activation_dtype, device=ops.device)
    calls: dict[str, Callable[[], object]] = {
        "all-reduce": lambda: group.all_reduce(y.copy_(x)),
        "all-gather": lambda: y.copy_(group.all_gather(x)[0]),
        "all-to-all": lambda: group.all_to_all(x, [len(x)], y, [len(x)]),
    }

    def step(call: Callable[[], object], beside: bool) -> Tensor:
        if beside:
            transfers.start(call)()
        else:
            ops.call_in_order(call)
        return y

    graphs = []  # They share memory, so none may be dropped before the others.
    for name, call in calls.items():
        for beside in (False, True):
            eager = partial(step, call, beside)
            graphs.append(device.capture(eager))
            for how, run in {"eager": eager, "captured": graphs[-1]}.items():
                x.normal_()
                if not torch.equal(run(), x):
                    raise RuntimeError(f"the {how} {name} gave other values")
                passed += 1
    graphs.clear()
    device.reset_graph_pool()
    return passed


async def decode(folder: Path, device: Device, tokens: list[int]) -> tuple[Answer, float]:
    """A reply, and the seconds of each of its steps."""
    settings: dict[str, Any] = {"load_format": "dummy", "max_num_seqs": 2, "max_model_len": 256}
    async with open_core(folder, device, device=device.ops.device.type, **settings) as core:
        answer = await core.generate(tokens, _TOKENS)
        started = time.perf_counter()
        await core.generate(tokens, _TOKENS)
        return answer, (time.perf_counter() - started) / _TOKENS


def in_a_model(setup: Setup, open_one: Callable[[], Device], group: GroupOfOne) -> dict[str, float]:
    """Decode with the collectives of `--tp` in every step, and without them."""
    device, queued, captured = open_one(), list[object](), list[int]()
    ops, capture = device.ops, device.capture

    def queue(collective: Callable[[Tensor], object], x: Tensor) -> None:
        queued.append(x.shape)
        ops.call_in_order(collective, x)

    def gather_logits(logits: Tensor, _: Part) -> Tensor:
        joined = torch.empty_like(logits)
        queue(lambda own: joined.copy_(group.all_gather(own)[0]), logits)
        return joined

    def counting_capture(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        before, graph = len(queued), capture(work)
        captured.append(len(queued) - before)
        return graph

    rows, per_step = TokenRows(partial(queue, group.all_reduce)), 2 * setup.layers + 1
    tokens = random_prompt(16, setup.vocabulary)
    with tempfile.TemporaryDirectory() as scratch:
        folder = setup.write_model(Path(scratch))
        with (
            patch.multiple(UNSHARDED, all_rows=rows, gather_logits=gather_logits),
            patch.object(device, "capture", counting_capture),
        ):
            found, slow = asyncio.run(decode(folder, device, tokens))
        expected, fast = asyncio.run(decode(folder, open_one(), tokens))
    if max(captured, default=0) < 2 * setup.layers:
        raise RuntimeError("the model's graphs held no collectives")
    if found != expected:
        raise RuntimeError("collectives over one rank changed a reply")
    return {
        "tokens": len(found.tokens),
        "microseconds": 1e6 * (slow - fast) / per_step,
    }


def main() -> None:
    setup = replace(TOY if sys.argv[1] == "cpu" else LLAMA_8B, layers=_LAYERS)
    open_one = partial(open_device, make_config(model="", device=setup.device, dtype=setup.dtype))
    device, passed = open_one(), []
    group = GroupOfOne(device.ops.device)
    device.stream("compute")(lambda: passed.append(check_collectives(device, group))).result()
    print(json.dumps({"collectives": passed[0], **in_a_model(setup, open_one, group)}), flush=True)


if __name__ == "__main__":
    main()
