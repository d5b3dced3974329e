"""Flags, made from the typed configs."""

import argparse
import difflib
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import msgspec
from msgspec import inspect

from engine.config import EngineConfig, make_config
from server.cli.vllm_flags import FLAGS, in_our_words


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would become ambiguous when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


class CommandParser(Parser):
    """The parser of one command. It takes vLLM's spellings too, and suggests one for a typo."""

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        arguments, unknown = super().parse_known_args(in_our_words(args or ()), namespace)
        known = [*re.findall(r"--[\w-]+", self.format_help()), *FLAGS]
        for flag in (word.partition("=")[0] for word in unknown if word.startswith("-")):
            for meant in difflib.get_close_matches(flag, known, n=1, cutoff=0.8):
                self.error(f"unrecognized arguments: {flag}: did you mean {meant}?")
        if "model_flag" in arguments:
            self._find_model(arguments, unknown)
        return arguments, unknown

    def _find_model(self, arguments: argparse.Namespace, unknown: list[str]) -> None:
        """MODEL and IN may be flags, or stand after a list of names, or apart from each other."""
        given = [word for word in (arguments.model, vars(arguments).get("input")) if word]
        while unknown and not unknown[0].startswith("-"):
            given.append(unknown.pop(0))
        places = {"model": arguments.model_flag}
        if "input" in arguments:
            places["input"] = arguments.input_flag
        missing = [name for name, value in places.items() if value is None]
        names = vars(arguments).get("served_model_name") or []
        while len(given) < len(missing) and len(names) > 1:
            given.insert(0, names.pop())
        if len(given) < len(missing):
            self.error(f"the following arguments are required: {missing[len(given)].upper()}")
        if len(given) == len(places):  # as in vLLM, the command line outranks a config file
            missing = list(places)
        unknown += given[len(missing) :]
        vars(arguments).update(places | dict(zip(missing, given, strict=False)))


def _add_flags(parser: argparse.ArgumentParser, *configs: type[msgspec.Struct]) -> None:
    """One flag for each described field, under the heading that the field names."""
    groups: dict[str, Any] = {}
    structs = cast(tuple[inspect.StructType, ...], inspect.multi_type_info(configs))
    for field in (field for struct in structs for field in struct.fields):
        if not isinstance(field.type, inspect.Metadata) or not field.type.extra_json_schema:
            continue
        heading, text = (field.type.extra_json_schema[key] for key in ("title", "description"))
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        if field.default and field.default is not msgspec.NODEFAULT:
            default = "on" if field.default is True else str(field.default).removesuffix(".0")
            text += f" (default: {default})"
        flag = f"--{field.name.replace('_', '-')}"
        options = _options(field.type.type) | (field.type.extra or {})
        if field.default is True:
            options["action"] = argparse.BooleanOptionalAction
        if field.name == "served_model_name":  # the first name matters, so the last flag decides
            options["action"] = "store"
        groups[heading].add_argument(flag, help=text, default=argparse.SUPPRESS, **options)


def _options(kind: inspect.Type) -> dict[str, Any]:
    match kind:
        case inspect.BoolType():
            return {"action": "store_true"}
        case inspect.LiteralType(values=values):
            return {"type": type(values[0]), "choices": values}
        case inspect.IntType():
            return {"type": int, "metavar": "N"}
        case inspect.FloatType():
            return {"type": float, "metavar": "X"}
        case inspect.ListType():
            return {"nargs": "+", "action": "extend"}
        case inspect.DictType():
            return {"type": _json, "metavar": "JSON"}
        case inspect.UnionType(types=(first, *_)):
            return _options(first)
    return {}


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"this is not JSON: {error}") from None


def settings_for(config: type[msgspec.Struct], arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        name: value for name, value in vars(arguments).items() if name in config.__struct_fields__
    }


def add_engine_arguments(parser: argparse.ArgumentParser, *configs: type[msgspec.Struct]) -> None:
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help="a hub id, a folder, FILE.gguf or REPO:Q4_K_M"
    )
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")
    add_engine_flags(parser, *configs)


def add_engine_flags(parser: argparse.ArgumentParser, *configs: type[msgspec.Struct]) -> None:
    """The engine's flags, after those of a command's own `configs`."""
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags, as `name: value`")
    levels = ["debug", "info", "warning", "error"]
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=levels,
        help="the least that is logged (default: info)",
    )
    _add_flags(parser, *configs, EngineConfig)


def engine_config(arguments: argparse.Namespace) -> EngineConfig:
    return make_config(**settings_for(EngineConfig, arguments))
