"""kvtier's Python interface. The names below are public, and all else in this package is not."""

from engine.api import Engine
from engine.errors import EngineError, InvalidRequest, Overloaded, Unavailable
from engine.params import Retention, SamplingParams
from engine.results import Delta, Usage

__all__ = [
    "Delta",
    "Engine",
    "EngineError",
    "InvalidRequest",
    "Overloaded",
    "Retention",
    "SamplingParams",
    "Unavailable",
    "Usage",
]
