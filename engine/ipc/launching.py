"""Starting a child's interpreter. The command line does so early, so this imports very little."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Launched(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: socket.socket


_ahead: dict[tuple[str, str | None], Launched] = {}


def launch(module: str, cwd: str | None = None, shared: Sequence[int] = ()) -> Launched:
    """Run `module`, with its end of a socket pair as the argument, and `shared` descriptors."""
    if launched := _ahead.pop((module, cwd), None):
        return launched
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *shared],
            env=_environment(),
            start_new_session=True,  # Ctrl-C is for the parent, which then stops its children
        )
    return Launched(process, ours)


def _environment() -> dict[str, str]:
    # Or a parent that found kvtier through `sys.path` would have a child that cannot.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment["PYTHONFAULTHANDLER"] = "1"  # so that the log says where a crash happened
    return environment if os.isatty(2) else environment | {"TQDM_DISABLE": "1"}


@contextlib.contextmanager
def launched_ahead(module: str) -> Iterator[None]:
    """Start `module` now, for a `launch` in the block to take, so that both import at once."""
    _ahead[module, None] = launch(module)
    try:
        yield
    finally:
        cancel_ahead()


def cancel_ahead() -> None:
    """End the processes that no `launch` has taken."""
    while _ahead:
        process, connection = _ahead.popitem()[1]
        connection.close()
        process.kill()
        process.wait()


def keep_torch_out() -> None:
    """Only a core computes, but transformers would spend seconds importing torch in a frontend."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
