"""Runs the GPU tests, measures the card's ceilings, and sets the engine's speed beside its targets.

The targets are for an H100 or H200 and the shape of Llama-3.1-8B in bfloat16. Rows that would
begin after `--minutes` are skipped, and `--only` runs them another time.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu import ranks
from benchmarks.gpu.checks import IN_A_REHEARSAL, ON_A_GPU, run_tests
from benchmarks.gpu.families import Family
from benchmarks.gpu.served import FEATURES, OneServerAtATime, Served
from benchmarks.gpu.setup import LLAMA_8B, TOY, Setup


class Row(NamedTuple):
    name: str
    unit: str
    measure: Callable[[], float]
    at_least: float | None = None
    at_most: float | None = None


def rows(setup: Setup, scratch: Path, servers: OneServerAtATime) -> Iterator[Row]:
    @cache
    def parts() -> Any:
        from benchmarks.gpu.features import Features  # after TRITON_INTERPRET is settled

        return Features(setup)

    def allowed_prefill_ms() -> float:
        attention = setup.layers * setup.heads * setup.head_size * setup.prompt
        return 1000 * 2 * setup.prompt * (setup.layer_parameters + attention) / parts().flops

    yield Row("ceiling: memory bandwidth", "GB/s", lambda: parts().bandwidth / 1e9)
    yield Row("ceiling: matrix products", "TFLOP/s", lambda: parts().flops / 1e12)
    yield Row("ceiling: pinned copy to the device", "GB/s", lambda: parts().pinned_rate / 1e9)
    yield Row("ceiling: one stream", "tokens/s", lambda: parts().bandwidth / setup.weight_bytes)
    yield Row("ceiling: prefill", "ms", allowed_prefill_ms)
    yield from (Row(*row) for row in ranks.rows(setup, scratch, servers))
    servers.close()
    yield from attention_rows(setup)
    yield Row("host-to-device restore", "% of a plain copy", lambda: 100 * parts().restore(), 85)
    name = "host-to-device restore, layer by layer"
    yield Row(name, "% of a plain copy", lambda: 100 * parts().restore_by_layers(), 85)
    yield from product_rows(setup)
    yield from server_rows(setup, Served(setup, scratch, servers), lambda: parts().bandwidth)
    for name in setup.families:
        yield from family_rows(name, Family(name, setup, scratch, servers), parts)


def server_rows(setup: Setup, served: Served, bandwidth: Callable[[], float]) -> Iterator[Row]:
    """In an order that starts each server once."""
    whole, short = setup.crowd_tokens, setup.crowd_tokens // 4
    crowd = f"{setup.crowd} requests of {whole} in"
    on_h200 = setup.device == "cuda" and "H200" in torch.cuda.get_device_name()

    def of_read_limit() -> float:
        return 100 * served.one_stream("default") * setup.weight_bytes / bandwidth()

    def reading_ratio() -> float:
        read = setup.weight_bytes + setup.streams * served.load.context * setup.token_bytes
        return served.load.step_seconds / (read / bandwidth())

    def against_default(variant: str, reply: int, feature: str = "") -> float:
        usual = served.throughput("default", reply)
        return served.throughput(variant, reply, feature) / usual

    def one_stream_speedup(variant: str) -> float:
        return 1 / served.one_stream("default") * served.one_stream(variant)

    yield Row("one stream", "% of the read limit", of_read_limit, 85)
    yield Row("one stream, sampling", "tokens/s", lambda: served.undrafted_rate)
    many = f"{setup.streams} streams at {setup.context} context"
    yield Row(many, "x reading weights and KV", reading_ratio, at_most=1.35)
    yield Row("idle between steps", "%", lambda: 100 * served.load.idle_share, at_most=5)
    yield Row(f"prefill of {setup.prompt} tokens", "ms", served.prefill_ms, at_most=255)
    measure = partial(served.throughput, "default", whole)
    yield Row(f"{crowd} and out", "output tokens/s", measure, 8500 if on_h200 else 6500)
    for feature in FEATURES:
        measure = partial(against_default, "default", short, feature)
        yield Row(f"{crowd}, {short} out, {feature}", "x without", measure, 0.93)
    name = f"{crowd}, {short} out, same bits"
    yield Row(name, "x without", lambda: 1 / against_default("no-deterministic", short), 0.93)
    yield Row(f"{crowd} and out, fp8", "x 16-bit", partial(against_default, "fp8", whole), 1.5)
    yield Row("one stream on fp8", "x 16-bit", partial(one_stream_speedup, "fp8"), 1.6)
    yield Row("one stream on int4", "x 16-bit", partial(one_stream_speedup, "int4"), 2.3)
    yield Row("n-gram drafts that are all right", "x no drafts", served.repeating_speedup, 1.8)
    yield Row("n-gram drafts that never are", "x no drafts", served.unpredictable_speed, 0.97)
    yield Row("first token from the host tier", "x sooner", served.host_hit_speedup, 8)


def family_rows(name: str, family: Family, parts: Callable[[], Any]) -> Iterator[Row]:
    def decode() -> float:
        return 100 * family.decode_bytes_per_second() / parts().bandwidth

    def prefill() -> float:
        return 100 * family.prefill_flops() / parts().flops

    yield Row(f"{name}: decode", "% of the read limit", decode, 80)
    yield Row(f"{name}: prefill", "% of matrix products", prefill, 75)


def attention_rows(setup: Setup) -> Iterator[Row]:
    from benchmarks.gpu import attention  # after TRITON_INTERPRET is settled

    return (Row(*row) for row in attention.rows(setup))


def product_rows(setup: Setup) -> Iterator[Row]:
    from benchmarks.gpu import products  # after TRITON_INTERPRET is settled

    return (Row(*row) for row in products.rows(setup))


def evaluate(row: Row, judged: bool, deadline: float = math.inf) -> dict[str, Any]:
    result: dict[str, Any] = {"name": row.name, "unit": row.unit, "value": None}
    result |= {"at_least": row.at_least, "at_most": row.at_most}
    if time.monotonic() > deadline:
        return result | {"status": "skipped", "error": "out of time"}
    try:
        value = row.measure()
    except Exception as error:
        traceback.print_exc()
        return result | {"status": "failed", "error": repr(error)}
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the server needs the memory
    if not judged or row.at_least is row.at_most is None:
        return result | {"value": value, "status": "ran"}
    met = (row.at_least or 0) <= value <= (row.at_most or value)
    return result | {"value": value, "status": "met" if met else "missed"}


def show(result: dict[str, Any]) -> dict[str, Any]:
    value = result.get("error") or f"{result['value']:.4g} {result['unit']}"
    bounds = (f"{k.replace('_', ' ')} {result[k]}" for k in ("at_least", "at_most") if result[k])
    print(f"{result['name']:50} {value:34} {''.join(bounds):14} {result['status']}", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run at toy size, without a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the JSON to a file")
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    parser.add_argument("--minutes", type=float, default=8.25, help="after which no row begins")
    arguments = parser.parse_args()
    setup, checks, started = LLAMA_8B, ON_A_GPU, time.monotonic()
    if missing := [name for name in ("engine_kernels", "pytest_asyncio") if not find_spec(name)]:
        sys.exit(f"error: {missing[0]} cannot be imported: run pip install -e '.[dev]' first")
    if arguments.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        setup, checks = TOY, IN_A_REHEARSAL
    elif not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU. --rehearse runs without one.")

    # The tests spend their time compiling, so they run together, and before anything is timed.
    tests = [Row(name, "tests passed", partial(run_tests, *what)) for name, what in checks.items()]
    tests = [row for row in tests if re.search(arguments.only, row.name)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(map(show, pool.map(partial(evaluate, judged=False), tests)))
    judged, deadline = not arguments.rehearse, started + 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as scratch, OneServerAtATime() as servers:
        for row in rows(setup, Path(scratch), servers):
            if re.search(arguments.only, row.name):
                results.append(show(evaluate(row, judged, deadline)))

    device = "rehearsal" if arguments.rehearse else torch.cuda.get_device_name()
    report = json.dumps({"device": device, "seconds": time.monotonic() - started, "rows": results})
    print(report)
    if arguments.json:
        arguments.json.write_text(report)
    sys.exit(any(result["status"] == "failed" for result in results))


if __name__ == "__main__":
    main()
