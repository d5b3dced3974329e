"""The public surface is exactly what surface.txt lists. A released line may never go or change.

After adding to it, run `python -m tests.test_surface > tests/surface.txt`.
"""

import argparse
import inspect
from pathlib import Path

import msgspec

import engine
from server import client
from server.cli import make_parser
from server.openapi import OPERATIONS


def members(kind):
    yield f"class {kind.__name__}({', '.join(b.__name__ for b in kind.__bases__)})"
    if issubclass(kind, msgspec.Struct):
        yield from fields(kind.__name__, kind)
    for name, member in vars(kind).items():
        if isinstance(member, property) and not name.startswith("_"):
            yield f"{kind.__name__}.{name}"
        elif inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            parameters = inspect.signature(member).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in parameters]
            yield f"{kind.__name__}.{name}{inspect.Signature(bare)}"


def fields(owner, kind):
    for field in msgspec.structs.fields(kind):
        default = field.default_factory() if callable(field.default_factory) else field.default
        yield f"{owner}.{field.encode_name}" + ("" if field.required else f" = {default!r}")


def arguments(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from arguments(f"{command} {name}", subparser)
        elif action.dest != "help":
            name = " ".join(action.option_strings) or action.dest.upper()
            for choice in action.choices or [""]:
                yield f"{command} {name} {choice}".rstrip()


def surface():
    for module in (engine, client):
        for name in module.__all__:
            yield from members(getattr(module, name))
    yield from fields("Engine(**settings)", engine.config.EngineConfig)
    flags = list(arguments("kvtier", make_parser()))
    shared = {f.removeprefix("kvtier serve") for f in flags} & {
        f.removeprefix("kvtier batch") for f in flags
    }
    for flag in flags:  # the engine's flags are listed once, for the three commands that have them
        command = flag.split()[1]
        if command == "serve" or flag.removeprefix(f"kvtier {command}") not in shared:
            yield flag
    for route, operation in OPERATIONS.items():
        yield f"{route} {' | '.join(body.__name__ for body in operation.bodies)}".rstrip()
    inherited = set(engine.SamplingParams.__struct_fields__)
    for body in dict.fromkeys(body for op in OPERATIONS.values() for body in op.bodies):
        own = set(body.__struct_fields__) - (
            inherited if issubclass(body, engine.SamplingParams) else set()
        )
        yield from (f"{body.__name__}.{name}" for name in sorted(own))


def test_nothing_has_come_or_gone_unlisted():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
