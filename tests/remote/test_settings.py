"""The URL of the remote tier, and the credentials that must never be shown."""

import http.server
import socketserver
import sys
import threading
import traceback

import pytest

from engine.config import EngineConfig, make_config
from engine.errors import EngineError
from engine.protocol.messages import StartCore
from engine.replicas.shared_core import _mismatch
from tests.support import stores
from tests.support.remote import chain, kinds, machine
from tiers.remote.url import PASSWORD_VARIABLE, parse_url

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("/shared/folder", "file:///FOLDER"),
        (f"http://:{SECRET}@host", "valkey://HOST"),
        (f"valkey://:{SECRET}/x@host", "%2F"),
        (f"valkey://user:12/{SECRET}@host", "%2F"),
        (f"valkey://user:12#{SECRET}@host", "%23"),
        (f"valkey://:{SECRET}@[host", "host or port"),
        (f"valkey://:{SECRET}@host:99999", "host or port"),
        (f"valkey://:{SECRET}@", "HOST"),
        (f"rediss://host?password={SECRET}", "ssl_ca_certs"),
        ("redis://host?ssl_ca_certs=ca.pem", "only rediss://"),
        (f"s3://key:{SECRET}@bucket", "AWS"),
        (f"s3://bucket/prefix?secret={SECRET}", "AWS"),
        ("s3:///prefix", "BUCKET"),
        ("file://shared/folder", "three slashes"),
        ("file:///a%00b", "file:///FOLDER"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, advice):
    with pytest.raises(EngineError, match=f"bad setting: remote_cache: .*{advice}") as refusal:
        make_config(model="model", remote_cache=url)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))
    assert SECRET not in repr(EngineConfig(model="model", remote_cache=url))


@pytest.mark.parametrize(("scheme", "module"), [("valkey", "valkey"), ("s3", "boto3")])
def test_a_missing_client_is_named_by_its_extra(scheme, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(EngineError, match=rf'pip install "\.\[{scheme}\]"'):
        make_config(model="model", remote_cache=f"{scheme}://name")


def test_the_password_comes_from_the_url_or_else_the_environment(monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, "inherited")
    url = parse_url("redis://ann:a%2Fb@c@[::1]:7000/2")
    assert (url.username, url.password, url.host, url.port) == ("ann", "a/b@c", "::1", 7000)
    assert url.public == "redis://[::1]:7000/2"
    assert parse_url("redis://ann@host").password == "inherited"


def test_settings_are_shown_without_the_password():
    url = f"valkey://:{SECRET}@host"
    start, other = (StartCore(make_config(model="m", remote_cache=u), "m") for u in (url, None))
    for shown in (repr(start), repr(parse_url(url)), _mismatch(other, start, None)):
        assert "valkey://host" in shown
        assert SECRET not in shown


@pytest.mark.parametrize("kind", kinds("fake_valkey", "real_valkey", "real_s3"))
async def test_wrong_credentials_are_a_miss_that_the_log_explains(kind, make_store, caplog):
    url = make_store(kind).url.replace(stores.PASSWORD, SECRET)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        assert await (await machine(url)).fetch(chain("prompt", 1)) == (0, "unavailable")
    assert ("SignatureDoesNotMatch" if "s3" in kind else "AuthenticationError") in caplog.text
    assert SECRET not in caplog.text


class EchoingValkey(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"-ERR unknown command %r\r\n" % self.request.recv(1024))


class EchoingS3(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        message = self.headers["Authorization"]
        body = f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>".encode()
        self.send_response(403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize(
    ("handler", "url", "reason"),
    [
        (EchoingValkey, "valkey://:dummy-password@127.0.0.1:{}", "ResponseError"),
        (EchoingS3, "s3://bucket", "S3 answered AccessDenied"),
    ],
)
async def test_a_server_that_quotes_the_credentials_is_not_quoted(handler, url, reason, caplog):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with stores.aws_environment(port := server.server_address[1]):
            await machine(url.format(port))
    assert reason in caplog.text
    assert "dummy" not in caplog.text
