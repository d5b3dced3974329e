"""A page on disk: its bytes, then a trailer that says what they are."""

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
    trailer = bytearray(TRAILER_SIZE + 1)  # one more, to notice a file that is too long
    size = os.readv(descriptor, [page, trailer])
    if size != len(page) + TRAILER_SIZE or trailer[:-1] != _trailer(key, page):
        raise DamagedPage


def _trailer(key: bytes, page: memoryview) -> bytes:
    return _TRAILER.pack(_MAGIC, FORMAT_VERSION, len(page), key, xxhash.xxh3_128_digest(page))
