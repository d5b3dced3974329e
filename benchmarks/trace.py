"""Replay a Mooncake-format trace, and report the share of it that was found in the cache.

With --blocks, one tier is simulated, a block to a page, under the product's eviction policy, LRU,
and an oracle that evicts by farthest next use. With --url, the prompts go to a running server.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.live_replay import replay_live
from benchmarks.mooncake import TraceError, read_trace
from benchmarks.simulated_tier import POLICIES, hit_rate

_BLOCK_TOKENS = 16


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trace", description=__doc__)
    parser.add_argument("trace", type=Path, help="JSON lines with timestamp and hash_ids")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--blocks", type=_positive, help="the capacity of the simulated tier")
    target.add_argument("--url", help="an OpenAI-compatible server, started with an empty cache")
    parser.add_argument(
        "--block-tokens",
        type=_positive,
        help=f"with --url: the tokens that stand for each block (default: {_BLOCK_TOKENS})",
    )
    parser.add_argument("--requests", type=_positive, help="replay only this many requests")
    parser.add_argument("--json", action="store_true", help="print the shares as JSON fractions")
    args = parser.parse_args(argv)
    if args.block_tokens and args.blocks:
        parser.error("--block-tokens applies only with --url")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    try:
        trace = read_trace(args.trace)[: args.requests]
        if args.blocks:
            heading = f"Blocks found in a cache of {args.blocks:,}"
            shares = {policy: hit_rate(trace, args.blocks, policy) for policy in POLICIES}
        else:
            heading = f"Prompt tokens at {args.url}"
            shares = asyncio.run(replay_live(trace, args.url, args.block_tokens or _BLOCK_TOKENS))
    except TraceError as error:
        sys.exit(f"error: {error}")
    figures = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
    print(json.dumps(shares) if args.json else f"{heading}: {figures}")


if __name__ == "__main__":
    main()
