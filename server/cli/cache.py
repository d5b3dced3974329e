"""Inspect, check or empty a disk cache. Safe while servers use it."""

import argparse
import json
import sys

from engine.config import disk_cache_folder, format_size
from engine.errors import EngineError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=["stats", "verify", "clear"],
        help="verify reads every page, drops the damaged ones, and exits with 1 if there were any",
    )
    parser.add_argument("folder", nargs="?", help="the cache's folder (default: the server's)")
    parser.add_argument("--disk-cache-dir", metavar="FOLDER", help="the same, as `serve` spells it")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    from tiers import maintenance

    folder = disk_cache_folder(arguments.folder or arguments.disk_cache_dir)
    try:
        report = getattr(maintenance, arguments.action)(folder)
    except maintenance.CacheError as error:
        raise EngineError(str(error)) from None
    if arguments.json:
        print(json.dumps(report))
    else:
        for name, value in report.items():
            print(f"{name.replace('_', ' ')}: {format_size(value) if name == 'bytes' else value}")
    if report.get("damaged_pages"):
        sys.exit(1)
