import json
import subprocess
import sys

import pytest


@pytest.mark.full
def test_it_runs_for_an_image_and_a_clip():
    sizes = "--side=112", "--tower-layers=1", "--layers=1", "--text-tokens=600"
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.encoder_stall", *sizes])
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["modality"] for row in rows] == ["image", "audio"]
    assert all(row["ratio"] > 0 for row in rows)
