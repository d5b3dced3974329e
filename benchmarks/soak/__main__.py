"""Abuse a server that is started here, on loopback. Exits with 1 if any check fails."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.soak import large, mixed, streams


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of mixed traffic")
    parser.add_argument("--only", choices=["mixed", "streams", "workers", "large"])
    parser.add_argument("--json", action="store_true", help="print each row as JSON")
    arguments = parser.parse_args()
    parts = {
        "mixed": lambda scratch: mixed.run(scratch, arguments.seconds),
        "streams": streams.run,
        "workers": streams.run_workers,
        "large": large.run,
    }
    failed = False
    for part in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            for finding in parts[part](Path(scratch)):
                failed |= finding.failed
                row = {"part": part, **finding._asdict(), "failed": finding.failed}
                print(json.dumps(row) if arguments.json else finding, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
