import sys
from pathlib import Path

# `python -m` searches the working folder first, where someone's own server.py would hide ours.
if Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
    del sys.path[0]

from server.cli import main

main()
