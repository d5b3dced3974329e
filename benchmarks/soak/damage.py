"""Damage to a cache folder that a server is using."""

import contextlib
import os
import random
from pathlib import Path


def damage_pages(folder: Path, dice: random.Random, share: float) -> None:
    pages = list(folder.glob("v1/pages/*"))
    for page in dice.sample(pages, round(share * len(pages))):
        with contextlib.suppress(FileNotFoundError):  # it was evicted first
            dice.choice((_flip_a_bit, _cut_short, _delete))(page, dice)


def delete_index(folder: Path) -> None:
    (folder / "v1/cache.db").unlink(missing_ok=True)


def _flip_a_bit(page: Path, dice: random.Random) -> None:
    with page.open("r+b") as file:
        if content := bytearray(file.read()):
            content[dice.randrange(len(content))] ^= 0x40
            file.seek(0)
            file.write(content)


def _cut_short(page: Path, dice: random.Random) -> None:
    os.truncate(page, dice.randint(0, page.stat().st_size // 2))


def _delete(page: Path, dice: random.Random) -> None:
    page.unlink()
