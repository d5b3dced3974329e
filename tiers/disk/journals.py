"""The files that SQLite keeps beside a database."""

import sqlite3
import threading
from pathlib import Path

_CREATING = threading.Lock()


def remove_journals(database: Path) -> None:
    for suffix in ("-wal", "-shm", "-journal"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)


def create_if_missing(database: Path) -> None:
    """Call this before each connection. It removes the journals that a deleted database left.

    SQLite would reuse them, and cut short the `-shm` file that this process's older connections
    still have mapped. Their next read would kill the process.
    """
    with _CREATING:
        if not database.exists():
            remove_journals(database)
            sqlite3.connect(database).close()
