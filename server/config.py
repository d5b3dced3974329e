"""The server's own settings."""

import os
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from engine.config import Size, about, checked_settings, parse_size

Url = Annotated[str, Meta(pattern=r"^https?://[^/\s]")]

VARIABLES = {"api_key": "KVTIER_API_KEY", "admin_key": "KVTIER_ADMIN_KEY"}
"""The settings that the environment can give."""

# As a browser sends it. One with a path, even `/`, or with a capital, would never match.
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/?#*\sA-Z]+")


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[str, about("server", "address to listen on")] = "127.0.0.1"
    port: Annotated[
        int, about("server", "port to listen on; 0 picks one"), Meta(ge=0, le=65535)
    ] = 8000
    served_model_name: Annotated[
        list[str] | None, about("server", "the model's names in requests (default: MODEL)", "NAME")
    ] = None
    extra_models: Annotated[
        list[str],
        about("server", "more models on this port, such as an embedder", "[NAME=]MODEL"),
    ] = msgspec.field(default_factory=list)
    api_key: Annotated[
        str | None,
        about(
            "server", "bearer token for all but /health and /ui (default: $KVTIER_API_KEY)", "KEY"
        ),
    ] = None
    admin_key: Annotated[
        str | None,
        about("server", "turns on /admin, as its bearer token (default: $KVTIER_ADMIN_KEY)", "KEY"),
    ] = None
    allowed_origins: Annotated[
        list[str],
        about("server", "origins whose pages may call the server, or * (default: none)", "ORIGIN"),
    ] = msgspec.field(default_factory=list)
    ssl_certfile: Annotated[
        str | None, about("server", "serve HTTPS, with this certificate chain in PEM", "FILE")
    ] = None
    ssl_keyfile: Annotated[
        str | None, about("server", "its private key, unless that is in the same file", "FILE")
    ] = None
    log_requests: Annotated[
        bool, about("server", "log each request's route, status and time, and none of its text")
    ] = False
    api_server_count: Annotated[
        int, about("server", "HTTP worker processes that share the port"), Meta(ge=1, le=64)
    ] = 1
    drain_timeout: Annotated[
        float,
        about("server", "how long running requests may take after SIGTERM", "SECONDS"),
        Meta(gt=0, le=86400),
    ] = 10.0
    response_store: Annotated[
        Size,
        about("server", "room for responses kept for previous_response_id; 0 keeps none", "SIZE"),
    ] = "256MiB"

    prometheus_gateway: Annotated[
        Url | None, about("metrics", "a Prometheus gateway to push to", "URL")
    ] = None
    statsd: Annotated[str | None, about("metrics", "a StatsD to push to", "HOST:PORT")] = None
    push_interval: Annotated[
        float, about("metrics", "seconds between pushes", "SECONDS"), Meta(ge=0.1)
    ] = 10.0

    @property
    def response_store_bytes(self) -> int:
        return parse_size("response_store", self.response_store)

    def __post_init__(self) -> None:
        if 0 < self.response_store_bytes < 1 << 20:
            raise ValueError("response_store must be 0, or at least 1MiB")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        if not all(self.served_model_name or ()):
            raise ValueError("served_model_name: it is empty")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                problem = f"{origin!r} is not * or an origin such as https://app.example:8443"
                raise ValueError(f"allowed_origins: {problem}")
        if self.statsd is not None:
            host, _, port = self.statsd.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65536):
                raise ValueError(f"statsd: {self.statsd!r} is not HOST:PORT")


def make_server_config(**settings: Any) -> ServerConfig:
    inherited = {name: os.environ.get(variable) or None for name, variable in VARIABLES.items()}
    return checked_settings(inherited | settings, ServerConfig)
