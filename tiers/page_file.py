"""A page on disk: its bytes, then a trailer that says what they are."""

import contextlib
import fcntl
import os
import struct

import xxhash

FORMAT_VERSION = 1

_MAGIC = b"KVTP"
_TRAILER = struct.Struct("<4sIQ32s16s")  # magic, version, length, key, XXH3-128 of the bytes
TRAILER_SIZE = _TRAILER.size


class DamagedPage(Exception):
    """A stored page is not what was written."""


def write_page(descriptor: int, key: bytes, page: memoryview) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        file.write(page)
        file.write(_trailer(key, page))


def read_page(descriptor: int, key: bytes, page: memoryview) -> None:
    """Fill `page` straight from the file. After DamagedPage it holds nothing of use."""
    size = _read_around_cache(descriptor, page) or os.preadv(descriptor, [page], 0)
    trailer = os.pread(descriptor, TRAILER_SIZE + 1, len(page))  # one more shows a file too long
    if size != len(page) or trailer != _trailer(key, page):
        raise DamagedPage


def _read_around_cache(descriptor: int, page: memoryview) -> int:
    """Have the disk fill `page` itself, unless the OS has the file cached. Gives 0 if it did not.

    That saves a copy, and memory for a page that the host tier is about to hold anyway.
    """
    try:
        os.preadv(descriptor, [bytearray(1)], len(page), os.RWF_NOWAIT)
    except BlockingIOError:
        with contextlib.suppress(OSError):  # it depends on the file system and the page's size
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
                return os.preadv(descriptor, [page], 0)
            finally:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    except (AttributeError, OSError):  # this system cannot tell what is cached
        pass
    return 0


def _trailer(key: bytes, page: memoryview) -> bytes:
    return _TRAILER.pack(_MAGIC, FORMAT_VERSION, len(page), key, xxhash.xxh3_128_digest(page))
