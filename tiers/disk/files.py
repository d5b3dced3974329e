"""Reading and writing the records of a segment's file."""

import contextlib
import mmap
import os
import threading
from collections.abc import Iterator, Sequence

from engine_kernels.system import read_without_caching
from tiers.disk.segment import MAX_PAGES, Record, record_size
from tiers.page_format import SEAL_SIZE, TRAILER_SIZE, trailer

_WRITING = os.O_WRONLY | os.O_NONBLOCK


class _Scratch(threading.local):
    """For what follows each page of a read. It is aligned, as direct reads need."""

    def __init__(self) -> None:
        size = MAX_PAGES * 2 * record_size(0)
        self.memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


_scratch = _Scratch()


def record_parts(records: Sequence[Record]) -> Iterator[memoryview | bytes]:
    """Each page's bytes, and then its trailer, its seal and the padding."""
    for name, _, _, data, seal in records:
        yield data
        yield (trailer(name, data) + seal).ljust(record_size(len(data)) - len(data), b"\0")


def write_records(path: str, first: int, records: Sequence[Record]) -> None:
    """Write from the `first` record's place on. After an error, the file is as it was."""
    parts, start = list(record_parts(records)), first * record_size(len(records[0].data))
    try:
        with _opened(path, _WRITING | os.O_CREAT) as descriptor:
            if os.pwritev(descriptor, parts, start) != sum(map(len, parts)):
                raise OSError("the disk took only part of a write")
    except OSError:
        trim(path, start)
        raise


def trim(path: str, size: int) -> None:
    """Cut a file to at most `size` bytes. An empty one is removed."""
    with contextlib.suppress(FileNotFoundError):
        if not size:
            os.unlink(path)  # noqa: PTH108
        elif os.lstat(path).st_size > size:
            with _opened(path, _WRITING) as descriptor:
                os.ftruncate(descriptor, size)


def read_records(
    path: str, first: int, names: Sequence[bytes], pages: Sequence[memoryview]
) -> list[bytes | None]:
    """Fill `pages` with one read. Gives the seal of each, or None if it is missing or damaged."""
    size = record_size(page_bytes := len(pages[0]))
    step = size - page_bytes
    tails = [_scratch.memory[place * step : (place + 1) * step] for place in range(len(pages))]
    parts = [part for pair in zip(pages, tails, strict=True) for part in pair]
    try:
        with _opened(path, os.O_RDONLY) as descriptor:
            # That saves a copy, and the host tier is about to hold these pages anyway.
            length = read_without_caching(descriptor, parts, first * size)
        count = (length + step - TRAILER_SIZE) // size  # version 1 ends after its trailer
    except OSError:
        count = 0
    return [
        bytes(tail[TRAILER_SIZE:][:SEAL_SIZE])
        if place < count and tail[:TRAILER_SIZE] == trailer(name, page)
        else None
        for place, (name, page, tail) in enumerate(zip(names, pages, tails, strict=True))
    ]


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
