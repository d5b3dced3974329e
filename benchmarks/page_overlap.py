"""How much of a slow transfer from a prefill replica is hidden under the prefill.

The link between two replicas is made to sleep for each byte, one transfer at a time. A prompt of
one chunk is timed to its first token with and without that delay, in turns, and the hidden share is
the part of the delay that did not make it longer. It also runs with pages that move only whole,
which should hide nothing. The replicas are in this process and compute on one thread, so two idle
cores are needed. The model has random weights.
"""

import argparse
import json
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import uvloop

from benchmarks.comparison import Row, show
from benchmarks.load import random_prompt
from engine import Engine, SamplingParams
from engine.replicas.launcher import LocalLauncher
from engine.worker.devices.device import Device
from tests.support.in_process import InProcess
from tests.support.models import byte_tokenizer
from tiers.peer import wire
from tiers.peer.wire import send

VOCABULARY = 1024
DELAY_SHARE = 0.5
"""The delay of all the pages, over the time without it. Only compute can hide a delay."""


class SlowLink:
    def __init__(self) -> None:
        self.seconds_per_byte, self.sent_bytes = 0.0, 0
        self._in_use = threading.Lock()

    def send(self, link: socket.socket, buffers: Sequence[memoryview]) -> None:
        with self._in_use:
            self.sent_bytes += (size := sum(map(len, buffers)))
            time.sleep(size * self.seconds_per_byte)
        send(link, buffers)


async def spawn_here(module: str, incoming: Any, inbox: Any) -> InProcess:
    return InProcess(inbox)


def write_model(folder: Path, width: int, layers: int) -> None:
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64}
    model = {"model_type": "llama", "vocab_size": VOCABULARY} | sizes | heads
    (folder / "config.json").write_text(json.dumps(model))
    byte_tokenizer().save_pretrained(folder)


async def measure(by_layers: bool, options: argparse.Namespace) -> Row:
    settings: dict[str, Any] = {"dp": 2, "prefill_replicas": 1, "peer_transport": "socket"}
    settings |= {"device": "cpu", "load_format": "dummy", "dtype": "bfloat16", "speculate": "off"}
    settings |= {"host_cache": 0, "disk_cache": 0, "device_cache_tokens": 2048}
    link = SlowLink()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_model(folder, options.width, options.layers)
        stack.enter_context(patch.object(LocalLauncher, "spawner", lambda *_: spawn_here))
        stack.enter_context(patch.object(wire, "send", link.send))
        if not by_layers:
            stack.enter_context(patch.object(Device, "min_copy_bytes", sys.maxsize))
        torch.set_num_threads(1)
        async with Engine(folder, **settings) as engine:

            async def run(seconds_per_byte: float) -> float:
                link.seconds_per_byte, link.sent_bytes = seconds_per_byte, 0
                prompt, started = random_prompt(512, VOCABULARY), time.perf_counter()
                await engine.generate(prompt, SamplingParams(max_tokens=1))
                return time.perf_counter() - started

            rate = DELAY_SHARE * min([await run(0) for _ in range(3)]) / link.sent_bytes
            plain, added, delays = [], [], []
            for _ in range(options.rounds):
                plain.append(await run(0))
                added.append(await run(rate) - plain[-1])
                delays.append(rate * link.sent_bytes)
            peer = (await engine.stats())["peer"]
    shares = sorted(1 - more / total for more, total in zip(added, delays, strict=True))
    return {
        "workload": "pages by layers" if by_layers else "whole pages",
        "unit": "share of the delay that is hidden",
        "share_of_pages_by_layers": peer["layered_pages"] / peer["loaded_pages"],
        "ms_without_delay": 1000 * median(plain),
        "ms_of_delay": 1000 * median(delays),
        "ms_added": 1000 * median(added),
        "hidden_share": median(shares),
        "lower_quartile": shares[len(shares) // 4],
        "upper_quartile": shares[-1 - len(shares) // 4],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page_overlap", description=__doc__)
    parser.add_argument("--width", type=int, default=768, help="a multiple of 64")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    show((uvloop.run(measure(by_layers, options)) for by_layers in (True, False)), options.json)


if __name__ == "__main__":
    main()
