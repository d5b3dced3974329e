"""Flags, made from the typed configs."""

import argparse
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
from msgspec import inspect

from engine.config import EngineConfig, make_config


class Parser(argparse.ArgumentParser):
    """Takes `_` for `-` in a flag's name, and reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would become ambiguous when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        return super().parse_known_args(args and [_with_dashes(word) for word in args], namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def add_flags(parser: argparse.ArgumentParser, config: type[msgspec.Struct]) -> None:
    """One flag for each described field, under the heading that the field names."""
    groups: dict[str, Any] = {}
    struct = inspect.type_info(config)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        if not isinstance(field.type, inspect.Metadata) or not field.type.extra_json_schema:
            continue
        heading, text = (field.type.extra_json_schema[key] for key in ("title", "description"))
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        if field.default and field.default is not msgspec.NODEFAULT:
            text += f" (default: {str(field.default).removesuffix('.0')})"
        flag = _with_dashes(f"--{field.name}")
        options = _options(field.type.type) | (field.type.extra or {})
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


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub id, or a folder")
    add_flags(parser, EngineConfig)


def engine_config(arguments: argparse.Namespace) -> EngineConfig:
    return make_config(**settings_for(EngineConfig, arguments))
