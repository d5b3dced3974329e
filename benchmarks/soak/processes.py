"""A server's processes, as the system sees them."""

import contextlib

import psutil

from tests.support.server import Server

_CORE, _WORKER = "engine.core.main", "server.workers.main"
_NAMES = {
    _CORE: "core",
    _WORKER: "HTTP worker",
    "engine.structured_output.xgrammar_main": "grammar compiler",
}


def frontend_of(server: Server) -> psutil.Process:
    return psutil.Process(server.process.pid)


def core_of(server: Server) -> psutil.Process:
    (core,) = _running(server, _CORE)
    return core


def workers_of(server: Server) -> list[psutil.Process]:
    """The HTTP workers, oldest first."""
    return _running(server, _WORKER)


def by_name(server: Server) -> dict[str, psutil.Process]:
    named = {"frontend": frontend_of(server)}
    for module, name in _NAMES.items():
        found = _running(server, module)
        named |= {name + f" {i}" * (len(found) > 1): one for i, one in enumerate(found, 1)}
    return named


def _running(server: Server, module: str) -> list[psutil.Process]:
    found = []
    for process in server.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (module in process.cmdline())
    return sorted(found, key=psutil.Process.create_time)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def client_ports(process: psutil.Process) -> set[int]:
    """Those at the other end of its connections."""
    return {each.raddr.port for each in process.net_connections("tcp") if each.raddr}


def own_memory(process: psutil.Process) -> int:
    """Resident bytes without mapped files, as the libraries' code would dilute any growth."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
