"""What a worker's frontend and the primary one say to each other."""

from engine.config import EngineConfig
from engine.protocol import messages as m
from engine.protocol.core_request import Adapter


class Welcome(m.Message):
    config: EngineConfig
    folder: str
    core: m.Ready


class SharedState(m.Message):
    """Sent again after each change."""

    adapters: dict[str, Adapter]
    max_requests: int


class CacheCleared(m.Message):
    pass


class Barrier(m.Message):
    """A worker sends it back, having acted on all that came before."""


class Started(m.Message):
    request_id: int
    version: str


class Rejected(m.Message):
    request_id: int
    kind: str
    """The name of the error's class."""
    reason: str


class AdapterReleased(m.Message):
    """It has been unloaded or replaced, and none of the worker's requests uses it any more."""

    number: int


ToWorker = Welcome | SharedState | CacheCleared | Barrier | Started | Rejected | m.Outputs
FromWorker = m.Submit | m.Abort | m.ReplyEnded | AdapterReleased | Barrier
