"""A tokenizer's own code runs only when the operator says so."""

import json
import os
import shutil
import subprocess
import sys

import pytest

TOKENIZER = """
import sys
from transformers import PreTrainedTokenizerFast

print("remote code ran", file=sys.stderr)


class Own(PreTrainedTokenizerFast):
    pass
"""


@pytest.mark.parametrize("trusted", [False, pytest.param(True, marks=pytest.mark.full)])
def test_even_with_a_yes_waiting_on_standard_input(tiny, tmp_path, trusted):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "own.py").write_text(TOKENIZER)
    path = folder / "tokenizer_config.json"
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    flags = ["--disk-cache=0", "--max-num-seqs=1", "--max-tokens=1"]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "engine",
            "chat",
            folder,
            *flags,
            *["--trust-remote-code"] * trusted,
        ],
        input="y\n",
        env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert ("remote code ran" in result.stderr) == trusted, result.stderr
    assert result.returncode == 0 or (not trusted and "custom code" in result.stderr), result.stderr
