"""What the primary process tells an HTTP worker, and the sockets that it offers."""

from pathlib import Path

from engine.protocol.messages import Failed, Message
from server.config import ServerConfig


class StartWorker(Message):
    config: ServerConfig
    listener: int
    """The descriptor of the public socket, which the worker has inherited."""
    models: list[str]
    """The main model, and the names of the extra ones."""
    sockets: str
    """A private folder."""

    @property
    def http_socket(self) -> Path:
        return Path(self.sockets) / "http"

    def hub_socket(self, model: int) -> Path:
        return Path(self.sockets) / f"hub-{model}"


class WorkerReady(Message):
    pass


FromWorker = WorkerReady | Failed
