"""The URL of `--remote-cache`. It may hold a password, so no message here quotes it."""

import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Literal
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

PASSWORD_VARIABLE = "KVTIER_REMOTE_CACHE_PASSWORD"

Kind = Literal["valkey", "s3", "file"]

_TLS_SCHEMES = ("valkeys", "rediss")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_CLIENTS = {"valkey": "valkey", "s3": "boto3"}  # by the name of the extra
_FORMS = "valkey://HOST, redis://HOST, rediss://HOST, s3://BUCKET/PREFIX or file:///FOLDER"
_ESCAPE = "In a password, write / as %2F, ? as %3F and # as %23"


class BadUrl(ValueError):
    """Its message is for the user."""


@dataclass(frozen=True)
class RemoteUrl:
    kind: Kind
    public: str
    """The URL without its credentials and options."""
    host: str = ""
    """The server, or the bucket."""
    port: int = 0
    path: str = ""
    """The database's number, the prefix or the folder."""
    tls: dict[str, str] | None = None
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)

    def check_client(self) -> None:
        if (module := _CLIENTS.get(self.kind)) and not find_spec(module):
            raise BadUrl(f'{self.public} needs: pip install ".[{self.kind}]" in a clone')


def parse_url(text: str) -> RemoteUrl:
    try:
        parts = urlsplit(text)
        port = parts.port
    except ValueError:
        raise BadUrl(f"its host or port is not valid. {_ESCAPE}") from None
    if parts.scheme in ("valkey", "redis", *_TLS_SCHEMES):
        return _valkey_url(parts, 6379 if port is None else port)
    if parts.scheme == "s3":
        if not re.fullmatch(r"[\w.-]+", parts.netloc) or re.search("[@?#]", text):
            settings = "The endpoint and credentials come from $AWS_ENDPOINT_URL and AWS's settings"
            raise BadUrl(f"it must be s3://BUCKET/PREFIX. {settings}")
        return RemoteUrl("s3", text, parts.netloc, path=parts.path.strip("/"))
    if parts.scheme == "file":
        folder = unquote(parts.path)
        if parts.netloc or not folder.startswith("/") or re.search("[?#\0]|%00", text):
            raise BadUrl("it must be file:///FOLDER, with three slashes")
        return RemoteUrl("file", text, path=folder)
    raise BadUrl(f"it must be {_FORMS}")


def without_credentials(text: str | None) -> str | None:
    try:
        return text and parse_url(text).public
    except BadUrl:
        return "(not valid)"


def _valkey_url(parts: SplitResult, port: int) -> RemoteUrl:
    if not parts.hostname or parts.fragment or not re.fullmatch(r"/?[0-9]{0,9}", parts.path):
        raise BadUrl(f"it must be {parts.scheme}://[USER:PASSWORD@]HOST[:PORT][/DB]. {_ESCAPE}")
    options, is_tls = dict(parse_qsl(parts.query, True)), parts.scheme in _TLS_SCHEMES
    if options.keys() - (_TLS_OPTIONS if is_tls else ()):
        raise BadUrl(f"only rediss:// takes options, and only {', '.join(_TLS_OPTIONS)}. {_ESCAPE}")
    return RemoteUrl(
        "valkey",
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}",
        parts.hostname,
        port,
        parts.path.lstrip("/") or "0",
        options if is_tls else None,
        unquote(parts.username or "") or None,
        unquote(parts.password or "") or os.environ.get(PASSWORD_VARIABLE) or None,
    )
