import json
import subprocess
import sys

import pytest

from benchmarks.gpu.checks import PROJECT


@pytest.mark.full
def test_every_overlap_is_measured_with_a_delay():
    sizes = ["--width=128", "--layers=2", "--rounds=1"]
    command = [sys.executable, "-m", "benchmarks.overlap", "--json", *sizes]
    rows = map(json.loads, subprocess.check_output(command, cwd=PROJECT).splitlines())
    assert [row["ms_of_all_delays"] > row["ms_of_one_delay"] > 0 for row in rows] == [True] * 6
