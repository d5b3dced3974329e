"""Answer a file of requests in OpenAI's batch format."""

import argparse
import contextlib
import sqlite3
import sys
from pathlib import Path

import uvloop

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.frontend.startup import open_frontend
from engine.models.progress import Progress
from server.batch.backlog import Backlog
from server.batch.lines import read_lines
from server.batch.output import Output, open_output
from server.batch.runner import BatchRunner
from server.cli.flags import add_engine_arguments, engine_config
from server.protocols.model_names import set_served_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL IN -o OUT [flags]"
    group = parser.add_argument_group("batch")
    group.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help="the file of results; if it holds some already, the run goes on from there",
    )
    group.add_argument("-i", "--input-file", dest="input_flag", metavar="IN", help="IN, as a flag")
    group.add_argument(
        "--retry-failed", action="store_true", help="run the lines again whose results are errors"
    )
    group.add_argument(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="the model's names in requests (default: MODEL)",
    )
    add_engine_arguments(parser)
    parser.add_argument("input", metavar="IN", nargs="?", help="a JSONL file of requests")


def run(arguments: argparse.Namespace) -> None:
    config = engine_config(arguments)
    names = arguments.served_model_name or [config.model]
    try:
        _run(config, names, Path(arguments.input), arguments.output, arguments.retry_failed)
    except OSError as error:
        raise EngineError(f"{error.filename or arguments.output}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise EngineError(f"cannot keep a copy of the input in $TMPDIR: {error}") from None


def _run(config: EngineConfig, names: list[str], source: Path, target: Path, retry: bool) -> None:
    with (
        source.open("rb") as file,
        open_output(target, source) as output,
        contextlib.closing(Backlog()) as backlog,
    ):
        backlog.load(read_lines(file), names[0])
        output.resume(backlog, retry)
        if backlog.answered < backlog.total:
            uvloop.run(_answer(config, names, backlog, output))
        counts = f"{backlog.answered} from earlier runs, {output.failures} failed"
        print(f"{target} has {backlog.total} results: {counts}", file=sys.stderr)
        if error := output.first_error:
            raise EngineError(f"line {error['line']} of {source}: {error['message']}")


async def _answer(config: EngineConfig, names: list[str], backlog: Backlog, output: Output) -> None:
    async with open_frontend(config) as frontend:
        set_served_names(frontend, names)
        runner = BatchRunner(frontend, names[0], output)
        left = backlog.total - backlog.answered
        await runner.sort(Progress(backlog.unanswered(), "sorting", left, unit="line"), backlog)
        done = backlog.answered + output.written
        with Progress(desc="answering", total=backlog.total, initial=done, unit="line") as progress:
            output.on_write = progress.update
            await runner.answer(backlog.queued())
