import json
import subprocess
import sys

import pytest

from benchmarks.gpu.checks import PROJECT


@pytest.mark.full
def test_a_delayed_transfer_is_measured_with_and_without_layers():
    sizes = ["--width=512", "--layers=4", "--rounds=1"]
    command = [sys.executable, "-m", "benchmarks.page_overlap", "--json", *sizes]
    layered, whole = map(json.loads, subprocess.check_output(command, cwd=PROJECT).splitlines())
    assert layered["ms_of_delay"] > 0 == whole["share_of_pages_by_layers"] < whole["ms_of_delay"]
