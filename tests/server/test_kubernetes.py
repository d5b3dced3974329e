"""examples/kubernetes.yaml, as far as it goes without a cluster."""

import socket
from pathlib import Path

import pytest
import requests
import yaml

from engine.protocol.messages import FLUSH_SECONDS
from server.cli import make_parser
from tests.support.core import slow_steps
from tests.support.http import client, serve_here

MANIFEST = Path(__file__).parents[2] / "examples/kubernetes.yaml"
POD = next(yaml.safe_load_all(MANIFEST.read_text()))["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def test_the_grace_period_covers_the_drain_and_hugepages_the_host_tier():
    flags = make_parser().parse_args(["serve", *CONTAINER["args"]])
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["terminationGracePeriodSeconds"] > pause + flags.drain_timeout + FLUSH_SECONDS
    assert flags.host_cache == CONTAINER["resources"]["limits"]["hugepages-2Mi"] + "B"


def test_the_probes_pass_without_the_key_and_a_reply_outlasts_sigterm(tiny, tmp_path):
    settings = dict(flag.removeprefix("--").split("=") for flag in CONTAINER["args"][1:])
    settings = {name.replace("-", "_"): value for name, value in settings.items()}
    settings |= {"host_cache": "16MiB", "disk_cache": "64MiB", "disk_cache_dir": tmp_path}
    settings |= {"remote_cache": f"file://{tmp_path}", "api_key": "k"}
    with serve_here(tiny, **settings) as server, client(server, "k") as api, slow_steps():
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        socket.create_connection(address).close()
        assert requests.get(server.url + CONTAINER["readinessProbe"]["httpGet"]["path"]).ok
        ask = {"model": "m", "prompt": "Hi", "max_tokens": 10, "extra_body": {"ignore_eos": True}}
        stream = api.completions.create(**ask, stream=True)
        next(stream)
        server.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
