"""How much memory this process may still use."""

import ctypes
from pathlib import Path

import psutil

# Mount point, limit, usage and the reclaimable part of the usage, for cgroup versions 2 and 1.
_CGROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory(system: Path = Path("/")) -> int:
    """Free RAM in bytes, or what is left under the container's limit if that is less."""
    room = [psutil.virtual_memory().available]
    for mount, *names in _CGROUPS:
        top = system / "sys/fs/cgroup" / mount
        group = _own_group(system, mount)
        for folder in (group, *group.parents):
            if (left := _room_in(top / folder, *names)) is not None:
                room.append(left)
    return min(room)


def _own_group(system: Path, controller: str) -> Path:
    try:
        lines = (system / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return Path()
    entries = (line.split(":", 2) for line in lines)
    paths = (path for _, controllers, path in entries if controller in controllers.split(","))
    return Path(next(paths, "").lstrip("/"))


def _room_in(folder: Path, limit: str, usage: str, reclaimable: str) -> int | None:
    try:
        room = int((folder / limit).read_text()) - int((folder / usage).read_text())
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such group, or a limit of "max"
        return None
    return max(0, room + int(stats.get(reclaimable, 0)))


def return_freed_memory() -> None:
    """glibc keeps what large temporaries have freed, which after loading is hundreds of MiB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
