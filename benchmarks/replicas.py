"""How near replicas come to the hit rate of one cache of their joint size.

`live` sends chats to real servers, with no peer fetch and no tier but the device's. Hit rates do
not depend on the model, so it has a toy one. `simulate` plays a Mooncake-format trace.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.mooncake import TraceError, read_trace
from benchmarks.simulated_replicas import Simulation
from benchmarks.soak.model import write_model
from engine import Engine, SamplingParams
from engine.errors import EngineError

_SYSTEM_TOKENS, _REPLY_TOKENS, _MOST_TURNS = 64, 16, 8

Row = dict[str, Any]


class Chat:
    """A user who has one conversation after another, and waits for each reply."""

    def __init__(self, seed: int) -> None:
        self._dice = random.Random(seed)
        self._tokens: list[int] = []
        self._turns_left = 0
        self._one_turn = asyncio.Lock()

    async def turn(self, engine: Engine, tally: Counter[str]) -> None:
        async with self._one_turn:
            if not self._turns_left:
                self._tokens = list(range(_SYSTEM_TOKENS))
                self._turns_left = self._dice.randint(2, _MOST_TURNS)
            self._turns_left -= 1
            self._tokens += self._dice.choices(range(256), k=self._dice.randint(32, 96))
            params = SamplingParams(max_tokens=_REPLY_TOKENS, temperature=0, ignore_eos=True)
            reply = await engine.generate(self._tokens, params)
            assert reply.usage
            tally.update(asked=len(self._tokens), reused=reply.usage.cached_tokens)
            self._tokens += reply.token_ids


async def _chat(model: Path, options: argparse.Namespace, replicas: int, routing: str) -> Row:
    """Every server gets the same turns."""
    chats = [Chat(seed) for seed in range(options.users)]
    turns, tally = iter(random.Random(0).choices(chats, k=options.requests)), Counter[str]()

    async def client() -> None:
        for chat in turns:
            await chat.turn(engine, tally)

    settings = {"dp": replicas, "routing": routing, "disable_peer_fetch": True}
    settings |= {
        "device_cache_tokens": options.tokens // replicas,
        "host_cache": 0,
        "disk_cache": 0,
        "speculate": "off",
    }
    async with Engine(model, load_format="dummy", device="cpu", **settings) as engine:
        await asyncio.gather(*(client() for _ in range(options.concurrency)))
        stats = await engine.stats()
    parts = [replica["stats"] for replica in stats["replicas"] or ()] or [stats]
    busiest = max(part["computed_tokens"] for part in parts) * replicas / stats["computed_tokens"]
    return _row(replicas, routing, tally["reused"] / tally["asked"], {"computed tokens": busiest})


def live(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch) / "model", layers=1, heads=1, head_size=64)
        for replicas, routing in _cases(options):
            yield asyncio.run(_chat(model, options, replicas, routing))


def simulate(options: argparse.Namespace) -> Iterator[Row]:
    simulation = Simulation(read_trace(options.trace))
    for replicas, routing in _cases(options):
        outcome = simulation.run(replicas, options.blocks, routing)
        row = _row(replicas, routing, outcome.hit_rate, outcome.busiest)
        yield row | {"routing_microseconds": outcome.routing_microseconds}


def _cases(options: argparse.Namespace) -> list[tuple[int, str]]:
    return [(1, "prefix"), *((n, each) for n in options.replicas for each in options.routing)]


def _row(replicas: int, routing: str, hit_rate: float, busiest: dict[str, float]) -> Row:
    return {"replicas": replicas, "routing": routing, "hit_rate": hit_rate, "busiest": busiest}


def _describe(row: Row) -> str:
    if row["replicas"] == 1:
        return f"one cache: hit rate {row['hit_rate']:.1%}"
    busiest = ", ".join(f"{load:.2f}x the mean {name}" for name, load in row["busiest"].items())
    took = row.get("routing_microseconds")
    return (
        f"{row['replicas']} replicas, {row['routing']}: hit rate {row['hit_rate']:.1%} "
        f"({row['share_of_one']:.0%} of one cache's); the busiest has {busiest}"
        + (f"; {took:.0f} microseconds to route" if took else "")
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas", description=__doc__)
    kinds = parser.add_subparsers(required=True)
    real, simulated = kinds.add_parser("live"), kinds.add_parser("simulate")
    real.add_argument("--tokens", type=_positive, default=12288, help="the caches' joint size")
    real.add_argument("--users", type=_positive, default=40)
    real.add_argument("--requests", type=_positive, default=1000)
    real.add_argument("--concurrency", type=_positive, default=4)
    simulated.add_argument("trace", type=Path, help="JSON lines with timestamp and hash_ids")
    simulated.add_argument("--blocks", type=_positive, default=20_000, help="their joint size")
    policies = ["prefix", "round-robin", "least-loaded"]
    for kind, run, replicas in ((real, live, [2]), (simulated, simulate, [8, 64])):
        kind.add_argument("--replicas", type=_positive, nargs="+", default=replicas)
        kind.add_argument("--routing", choices=policies, nargs="+", default=policies)
        kind.add_argument("--json", action="store_true", help="print a line of JSON for each row")
        kind.set_defaults(run=run)
    options = parser.parse_args(argv)
    if options.run is simulate and options.blocks < max(options.replicas):
        parser.error("--blocks must give each replica at least one")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options, one = _parse(argv), None
    try:
        for row in options.run(options):
            one = one or row
            row["share_of_one"] = row["hit_rate"] / (one["hit_rate"] or 1)
            print(json.dumps(row) if options.json else _describe(row), flush=True)
    except (TraceError, EngineError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
