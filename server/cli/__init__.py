"""The command line: `kvtier`, or `python -m engine`. Its flags are public, and its code is not."""

import contextlib
import gc
import os
import sys
from typing import TYPE_CHECKING

from engine.errors import EngineError
from engine.ipc.launching import cancel_ahead, keep_torch_out, launched_ahead
from engine.ipc.logs import log_to_stderr, set_log_level

if TYPE_CHECKING:
    from server.cli.flags import Parser


def make_parser() -> "Parser":
    # These take half a second to import, and by then the core should be importing torch.
    from importlib.metadata import version

    from server.cli import batch, cache, chat, serve
    from server.cli.flags import CommandParser, Parser

    parser = Parser(
        prog="kvtier",
        description="An LLM server that never computes the same prompt twice.",
        epilog="`kvtier COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=version("kvtier"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=CommandParser)
    for name, command in (("serve", serve), ("chat", chat), ("batch", batch), ("cache", cache)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _core_launched_ahead() -> contextlib.AbstractContextManager[None]:
    words = sys.argv[1:]
    needs_core = words[:1] in (["serve"], ["chat"], ["batch"]) and not {"-h", "--help"} & {*words}
    return launched_ahead("engine.core.main") if needs_core else contextlib.nullcontext()


def main() -> None:
    log_to_stderr()
    keep_torch_out()
    gc.set_threshold(100_000)  # importing makes many objects, and no garbage
    try:
        with _core_launched_ahead():
            arguments = make_parser().parse_args()
            if level := vars(arguments).get("log_level"):
                set_log_level(level)
                cancel_ahead()  # a core takes its level from its environment
            arguments.run(arguments)
    except EngineError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.stdout.flush()
        os._exit(130)  # a normal exit would wait for a download's threads
