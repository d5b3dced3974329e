"""The most tokens a second that one stream could have, since each must read the weights."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open

from engine.models.files import read_json
from engine_kernels.cpu import CpuOps


def memory_rate(mebibytes: int) -> Callable[[], float]:
    """Bytes a second: the better of torch's sum and our one-row product, on all cores."""
    ops = CpuOps(torch.device("cpu"), torch.bfloat16)
    plain = torch.ones(256 * mebibytes, 2048, dtype=torch.bfloat16)
    packed, row, words = ops.pack(plain), torch.ones(1, 2048), plain.view(torch.float32)

    def measure() -> float:
        times = [_seconds(read) for read in (words.sum, lambda: ops.linear(row, packed)) * 3]
        return plain.nbytes / min(times)

    return measure


def weight_bytes(folder: Path) -> tuple[int, float]:
    """All the weights in 16 bits, and those that one token reads."""
    config, sizes = read_json(folder / "config.json"), {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                sizes[name] = 2 * torch.Size(file.get_slice(name).get_shape()).numel()
    count = config.get("num_local_experts") or config.get("num_experts") or 1
    idle = 1 - config.get("num_experts_per_tok", count) / count
    experts = sum(size for name, size in sizes.items() if ".experts." in name or "_linear" in name)
    table = sizes["model.embed_tokens.weight"] if "lm_head.weight" in sizes else 0
    return sum(sizes.values()), sum(sizes.values()) - idle * experts - table


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
