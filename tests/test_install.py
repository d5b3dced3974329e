"""What a wheel holds, and that it runs from any folder."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"engine": "", "server": "", "tiers": "", "engine_kernels": "kernels"}


def test_a_users_own_modules_do_not_hide_ours(tmp_path):
    for name in ("server", "uvloop"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('this is not kvtier')")
    command = [sys.executable, "-m", "engine", "--help"]
    assert "serve" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.full
def test_a_wheel_has_every_file_of_the_packages_and_no_other(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    expected = {
        str(path.relative_to(source / parent))
        for package, parent in PACKAGES.items()
        for path in (source / parent / package).rglob("*")
        if path.is_file()
    }
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source]
    subprocess.run(build, cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected
