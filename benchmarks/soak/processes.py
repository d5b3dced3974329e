"""A server's two processes, as the system sees them."""

import psutil

from benchmarks.servers import Server


def front_of(server: Server) -> psutil.Process:
    return psutil.Process(server.process.pid)


def core_of(server: Server) -> psutil.Process:
    (core,) = (p for p in front_of(server).children() if "engine.actors.core_main" in p.cmdline())
    return core


def own_memory(process: psutil.Process) -> int:
    """Resident bytes without mapped files, as the libraries' code would dilute any growth."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
