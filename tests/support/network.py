"""A network that has only loopback, for libraries that would reach beyond it."""

import subprocess

import pytest


def isolated():
    """The start of a command that runs in one. Skips the test where none can be had."""
    prefix = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("`unshare -n` or `ip` is refused here, and this does not run without them")
    return prefix
