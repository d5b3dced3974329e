"""Damage to a cache folder that a server is using."""

import contextlib
import os
import random
from pathlib import Path

from benchmarks.soak.migration import may_hold_old_pages


def damage_pages(folder: Path, dice: random.Random, share: float) -> None:
    """Migrated pages are spared, so that any of them that is lost was lost by the server."""
    for segment in (path for path in sorted(folder.glob("v2/segments/*")) if dice.random() < share):
        with contextlib.suppress(FileNotFoundError):  # it was evicted first
            if not may_hold_old_pages(segment):
                dice.choice((_flip_a_bit, _cut_short, _delete))(segment, dice)


def delete_index(folder: Path) -> None:
    (folder / "v2/kvtier-index/cache.db").unlink(missing_ok=True)


def _flip_a_bit(segment: Path, dice: random.Random) -> None:
    with segment.open("r+b") as file:
        if content := bytearray(file.read()):
            content[dice.randrange(len(content))] ^= 0x40
            file.seek(0)
            file.write(content)


def _cut_short(segment: Path, dice: random.Random) -> None:
    os.truncate(segment, dice.randint(0, segment.stat().st_size // 2))


def _delete(segment: Path, dice: random.Random) -> None:
    segment.unlink()
