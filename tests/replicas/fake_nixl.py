"""The calls of NIXL that we make, between agents of one process, for where it is not installed."""

import ctypes
import importlib.machinery
import queue
import sys
from types import ModuleType, SimpleNamespace

import pytest


class Agent:
    notifications: dict[bytes, queue.SimpleQueue] = {}  # noqa: RUF012

    def __init__(self, name, config):
        self._name = name.encode()
        self.notifications[self._name] = queue.SimpleQueue()

    def register_memory(self, regions, kind):
        pass

    def get_agent_metadata(self):
        return self._name

    def add_remote_agent(self, metadata):
        return metadata

    def remove_remote_agent(self, name):
        pass

    def get_xfer_descs(self, spans, kind):
        return spans

    def initialize_xfer(self, operation, ours, theirs, peer, notification):
        copies = list(zip(ours, theirs, strict=True))
        return SimpleNamespace(copies=copies, ends=(peer, notification), release=lambda: None)

    def transfer(self, handle):
        return "PROC"

    def check_xfer_state(self, handle):
        for (target, size, _), (source, _, _) in handle.copies:
            ctypes.memmove(target, source, size)
        self.send_notif(*handle.ends)
        return "DONE"

    def send_notif(self, peer, notification):
        self.notifications[peer].put(notification)

    def get_new_notifs(self):
        mine = self.notifications[self._name]
        return {"any": [mine.get() for _ in range(mine.qsize())]}


def use_nixl(kind, monkeypatch):
    """`kind` is "fake", or the value of UCX_TLS for the real one, which is kept to loopback."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("NIXL_LOG_LEVEL", "WARN")
    if kind != "fake":
        monkeypatch.setenv("UCX_TLS", kind)
        pytest.importorskip("nixl")
        return
    module = ModuleType("nixl")
    module.__spec__ = importlib.machinery.ModuleSpec("nixl", None)
    module.nixl_agent, module.nixl_agent_config = Agent, dict
    monkeypatch.setitem(sys.modules, "nixl", module)
