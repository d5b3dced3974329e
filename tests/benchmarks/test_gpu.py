import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.__main__ import Row, evaluate


@pytest.mark.full
def test_the_rehearsal_runs_every_row():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads(result.stdout.splitlines()[-1])["rows"]
    assert [row["status"] for row in rows] == ["ran"] * 33


def test_a_row_is_met_missed_or_failed():
    rows = [
        Row("a", "", lambda: 5, at_least=5),
        Row("b", "", lambda: 5, at_least=6),
        Row("c", "", lambda: 5, at_most=4),
        Row("d", "", lambda: 1 / 0, at_most=4),
    ]
    statuses = [evaluate(row, judged=True)["status"] for row in rows]
    assert statuses == ["met", "missed", "missed", "failed"]
