"""Inspect, fill, prune or move a disk cache. Safe while servers use it."""

import argparse
import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

from engine.config import disk_cache_folder, parse_size, read_cipher
from engine.errors import EngineError
from server.cli import warm
from server.protocols.responses.store import ResponseStore, store_file
from tiers.disk import archive, maintenance
from tiers.disk.maintenance import ModelUsage, Report
from tiers.keys import tenant_digest
from tiers.sizes import format_size

_ACTIONS = {
    "stats": "Count the pages and their bytes, and give the folder's cap.",
    "ls": "List each model's pages, with their size, age and hits.",
    "verify": "Read every page, drop the damaged, and exit with 1 if there were any.",
    "prune": "Remove the pages of a model, those not used for some time, or those beyond a size.",
    "erase": "Remove the pages and stored responses of one cache_salt.",
    "clear": "Remove every page, of every model, and every stored response.",
    "export": "Write the pages to a file, to carry them to another machine.",
    "import": "Add the pages of an exported file.",
}
_SIZES = "bytes", "cap", "freed_bytes", "written_bytes_per_day"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    of = {
        name: actions.add_parser(name, help=text, description=text, prog=f"{parser.prog} {name}")
        for name, text in _ACTIONS.items()
    }
    for name in ("export", "import"):
        of[name].add_argument("file", type=Path, metavar="FILE", help="a tar file")
    for name in ("export", "prune"):
        of[name].add_argument("--model", help="only this model, as `ls` names it")
    of["prune"].add_argument("--older-than", metavar="AGE", help="since the last use, such as 7d")
    of["prune"].add_argument("--size", help="then evict until the folder is no larger than this")
    of["erase"].add_argument("--cache-salt", required=True, metavar="SALT")
    of["erase"].add_argument("--cache-key-file", metavar="FILE", help="if the servers have one")
    for action in of.values():
        place = action.add_mutually_exclusive_group()
        place.add_argument(
            "folder", nargs="?", metavar="DIR", help="the cache (default: ~/.cache/kvtier/pages)"
        )
        place.add_argument("--disk-cache-dir", metavar="DIR", help="the same, as `serve` spells it")
        action.add_argument("--json", action="store_true", help="print the result as JSON")
    warm.add_arguments(actions.add_parser("warm", help=warm.__doc__, description=warm.__doc__))


def run(arguments: argparse.Namespace) -> None:
    if arguments.action == "warm":
        warm.run(arguments)
        return
    if "" in (arguments.folder, arguments.disk_cache_dir):  # it must not clear the default one
        raise EngineError("the folder's name is empty")
    folder = disk_cache_folder(arguments.folder or arguments.disk_cache_dir)
    try:
        if arguments.action == "ls":
            _show_models(maintenance.usage_by_model(folder), arguments.json)
        else:
            _show_report(_report(folder, arguments), arguments.json)
    except maintenance.CacheError as error:
        raise EngineError(str(error)) from None


def _report(folder: Path, arguments: argparse.Namespace) -> Report:
    match arguments.action:
        case "stats":
            return maintenance.stats(folder)
        case "verify":
            return maintenance.verify(folder)
        case "export":
            return archive.export_pages(folder, arguments.file, arguments.model)
        case "import":
            return archive.import_pages(folder, arguments.file)
        case "prune":
            model, age, size = arguments.model, arguments.older_than, arguments.size
            if model is age is size is None:
                raise EngineError("give --model, --older-than or --size")
            age = None if age is None else _parse_age(age)
            size = None if size is None else parse_size("size", size)
            return maintenance.prune(folder, model, age, size)
        case "erase":
            return _clear(folder, arguments.cache_salt, arguments.cache_key_file)
    return _clear(folder, None, None)


def _clear(folder: Path, salt: str | None, key_file: str | None) -> Report:
    if salt == "":
        raise EngineError("--cache-salt is empty")
    cipher = read_cipher(key_file)
    report = maintenance.clear(folder, None if salt is None else tenant_digest(salt), cipher)
    if store_file(folder).exists():
        report["removed_responses"] = ResponseStore(store_file(folder), 0, cipher).clear(salt)
    return report


def _show_report(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
    for name, value in report.items():
        if value is not None and not as_json:
            shown = format_size(value) if name in _SIZES and isinstance(value, int) else value
            print(f"{name.replace('_', ' ')}: {shown}")
    if report.get("damaged_pages"):
        sys.exit(1)


def _show_models(models: list[ModelUsage], as_json: bool) -> None:
    if as_json:
        print(json.dumps([asdict(usage) for usage in models]))
        return
    row = "{:>12} {:>11} {:>12} {:>7} {:>9}  {}".format
    print(row("pages", "size", "hits", "oldest", "last use", "model"))
    for usage in models:
        name = usage.model if usage.model.isprintable() else ascii(usage.model)
        name += f" ({usage.encrypted_pages:,} encrypted)" if usage.encrypted_pages else ""
        ages = map(_format_age, (usage.oldest_seconds, usage.idle_seconds))
        print(row(f"{usage.pages:,}", format_size(usage.bytes), f"{usage.hits:,}", *ages, name))


def _parse_age(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([dhms])", text.lower())):
        raise EngineError(f"--older-than must be an age such as 7d, 12h or 30m, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _format_age(seconds: float) -> str:
    unit = next((unit for unit, length in _SECONDS.items() if seconds >= length), "s")
    return f"{seconds // _SECONDS[unit]:.0f}{unit}"
