"""Real replicas in the test's own process, which spares each test the start of several."""

import pytest

from engine import Engine
from engine.replicas.launcher import LocalLauncher
from tests.support.in_process import InProcess

SETTINGS = {"device": "cpu", "host_cache": 0, "disk_cache": 0, "device_cache_tokens": 4096}
SETTINGS |= {"enforce_eager": True, "speculate": "off", "peer_transport": "socket"}


@pytest.fixture
def cores(monkeypatch):
    """The latest core of each replica."""
    latest = {}

    def spawner(launcher, replica):
        async def spawn(module, incoming, inbox):
            latest[replica] = InProcess(inbox)
            return latest[replica]

        return spawn

    monkeypatch.setattr(LocalLauncher, "spawner", spawner)
    return latest


@pytest.fixture
def replicas(tiny, cores):
    """Makes an Engine with two. The host and disk tiers are off unless asked for."""
    return lambda **settings: Engine(tiny, **SETTINGS | {"dp": 2} | settings)
