"""The server's own settings. Internal."""

from typing import Annotated

import msgspec
from msgspec import Meta

from engine.config import about

Key = Annotated[str, Meta(min_length=1)]
Url = Annotated[str, Meta(pattern=r"^https?://[^/\s]")]


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[str, about("server", "address to listen on")] = "127.0.0.1"
    port: Annotated[
        int, about("server", "port to listen on; 0 picks one"), Meta(ge=0, le=65535)
    ] = 8000
    served_model_name: Annotated[
        str | None, about("server", "the model's name in requests (default: MODEL)")
    ] = None
    api_key: Annotated[
        Key | None,
        about("server", "bearer token for all but /health and /ui (default: $KVTIER_API_KEY)"),
    ] = None
    admin_key: Annotated[
        Key | None,
        about("server", "turns on /admin, as its bearer token (default: $KVTIER_ADMIN_KEY)"),
    ] = None
    allowed_origins: Annotated[
        list[str], about("server", "origins whose pages may call the server, or * (default: none)")
    ] = msgspec.field(default_factory=list)

    prometheus_gateway: Annotated[
        Url | None, about("metrics", "URL of a Prometheus gateway to push to")
    ] = None
    statsd: Annotated[str | None, about("metrics", "HOST:PORT of a StatsD to push to")] = None
    push_interval: Annotated[float, about("metrics", "seconds between pushes"), Meta(ge=0.1)] = 10.0

    def __post_init__(self) -> None:
        if self.statsd is not None:
            host, _, port = self.statsd.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65536):
                raise ValueError(f"statsd: {self.statsd!r} is not HOST:PORT")
