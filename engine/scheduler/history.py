"""Which pages this process has had, so that a miss can be told from an eviction."""

from array import array

_SLOTS = 1 << 20


class History:
    """A table of fixed size, in which a new key may displace an old one."""

    def __init__(self) -> None:
        self._marks = array("I", bytes(4 * _SLOTS))

    def add(self, key: bytes) -> None:
        slot, mark = _place(key)
        self._marks[slot] = mark

    def __contains__(self, key: bytes) -> bool:
        slot, mark = _place(key)
        return self._marks[slot] == mark


def _place(key: bytes) -> tuple[int, int]:
    return int.from_bytes(key[:4]) % _SLOTS, int.from_bytes(key[4:8]) | 1
