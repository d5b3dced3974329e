"""Finding and reading the pages of a prompt. Every call blocks, and may come from any thread."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from tiers.cipher import PageCipher
from tiers.disk.files import read_records
from tiers.disk.folder import CacheFolder
from tiers.page_format import DamagedPage
from tiers.pages import Fingerprint, MissDiagnosis, MissReason


class _Extent(NamedTuple):
    """Consecutive records of one file."""

    path: str
    first: int
    length: int


class DiskReader:
    def __init__(self, folder: CacheFolder, cipher: PageCipher) -> None:
        self._folder, self._cipher = folder, cipher

    def count_present(self, keys: Sequence[bytes]) -> int:
        """How many of `keys` are here before the first that is not."""
        count = 0
        while count < len(keys) and (extent := self._locate(keys, count)):
            count += extent.length
        return count

    def find_last(self, keys: Sequence[bytes]) -> int:
        """The position after the last of `keys` that is here, or 0."""
        return next((end for end in range(len(keys), 0, -1) if self._locate(keys, end - 1)), 0)

    def read(self, buffers: Sequence[tuple[bytes, memoryview]]) -> tuple[int, MissReason | None]:
        """Fill each key's buffer. Gives how many leading ones are sound, and why no more are."""
        keys, done = [key for key, _ in buffers], 0
        while done < len(keys):
            if not (extent := self._locate(keys, done)):
                return done, "evicted"
            sound = self._read_extent(extent, buffers[done : done + extent.length])
            done += sound
            if sound < extent.length:
                with self._folder.index.transact():  # it may just have been evicted or migrated
                    now = self._locate(keys, done)
                if now and (now.path, now.first) == (extent.path, extent.first + sound):
                    return done, "damaged"
        return done, None

    def diagnose(self, key: bytes, fingerprint: Fingerprint) -> MissDiagnosis:
        return self._folder.history.diagnose(self._cipher.name(key), fingerprint)

    def _locate(self, keys: Sequence[bytes], start: int) -> _Extent | None:
        folder, name = self._folder, self._cipher.name(keys[start])
        segment = folder.index.find(name)
        # Anyone can write a page of version 1, so with a key none is read.
        if not segment and folder.version_1.exists and not self._cipher.encrypts:
            if folder.version_1.has(name):
                return _Extent(folder.version_1.path(name), 0, 1)
            segment = folder.index.find(name)  # it may have been migrated since the first look
        if not segment:
            return None
        stored = segment.names[(first := segment.names.index(name)) :]
        pairs = zip(stored, map(self._cipher.name, keys[start : start + len(stored)]), strict=False)
        length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return _Extent(folder.file_of(segment.number), first, length)

    def _read_extent(self, extent: _Extent, buffers: Sequence[tuple[bytes, memoryview]]) -> int:
        names, pages = [self._cipher.name(key) for key, _ in buffers], [page for _, page in buffers]
        for count, seal in enumerate(read_records(extent.path, extent.first, names, pages)):
            if seal is None:
                return count
            try:
                self._cipher.open(names[count], pages[count], seal)
            except DamagedPage:
                return count
        return len(buffers)
