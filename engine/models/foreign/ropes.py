"""Ropes that vary with length. Left alone, they would follow the longest sequence in a batch."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from engine.models.foreign.blueprint import Unfit


def settle_ropes(root: Any, length: int) -> bool:
    """Make every step turn as a sequence of `length` does. Returns whether that mattered."""
    if not re.search("dynamic|longrope", str(getattr(root.config, "rope_parameters", ""))):
        return False
    ropes = [module for module in root.modules() if "Rotary" in type(module).__name__]
    if not ropes:
        raise Unfit("its rope varies with length, and has no module of its own")
    for rope in ropes:
        rope.forward = partial(_beside_last, rope.forward, length - 1)
    return True


def _beside_last(
    forward: Callable[..., Any],
    last: int,
    x: Tensor,
    position_ids: Tensor,
    *more: Any,
    **named: Any,
) -> tuple[Tensor, ...]:
    tables = forward(x, F.pad(position_ids, (0, 1), value=last), *more, **named)
    return tuple(table[..., :-1, :] for table in tables)
