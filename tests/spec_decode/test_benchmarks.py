"""The benchmarks run, at toy size. Their figures are not judged here."""

import json

import pytest

from tests.benchmarks.test_serving import run

pytestmark = pytest.mark.full


def test_speculation(tiny):
    models = [f"--{name}={tiny}" for name in ("model", "large-model", "draft-model")]
    output = run("speculation", *models, "--rounds=1", "--pairs=1", "--tokens=24", "--json")
    rows = [json.loads(line) for line in output.splitlines()]
    assert len(rows) == 11
    assert not any("differed" in row["workload"] for row in rows)


def test_admission(tiny):
    output = run("admission", "--model", tiny, "--layers=1", "--only=real", "--rounds=1", "--json")
    assert [json.loads(line)["ratio"] > 0 for line in output.splitlines()] == [True, True]
