"""kvtier's Python interface. The names below are public, and all else in this package is not."""

from engine.api import Engine
from engine.errors import EngineError, InvalidRequest, Overloaded, Unavailable
from engine.grammars.spec import StructuredOutputs
from engine.params import Broadcast, Retention, SamplingParams
from engine.results import Delta, Logprob, Usage
from engine.text.chat.types import Chat, ToolCall

__all__ = [
    "Broadcast",
    "Chat",
    "Delta",
    "Engine",
    "EngineError",
    "InvalidRequest",
    "Logprob",
    "Overloaded",
    "Retention",
    "SamplingParams",
    "StructuredOutputs",
    "ToolCall",
    "Unavailable",
    "Usage",
]
