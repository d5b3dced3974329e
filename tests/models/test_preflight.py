"""A model that cannot be served is refused before its weights are downloaded."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import HfApi
from transformers import AutoConfig

from engine import EngineError
from engine.config import make_config
from engine.models.config import read_config
from engine.models.files import locate
from engine.worker.preflight import check_model
from tests.support.families import COMMON, make_model, save

COMMIT = "c" * 40


def check(folder, family, settings=None, **fields):
    config = AutoConfig.for_model(family).to_diff_dict() | fields
    (folder / "config.json").write_text(json.dumps(config))
    check_model(make_config(model=folder, **settings or {}), read_config(folder))


@pytest.mark.parametrize(
    ("family", "fields", "mechanism"),
    [
        ("granite_swa", {}, "sinks"),
        ("falcon_h1", {}, "state outside"),
        ("kimi_linear", {}, "linear_attention layers"),
        ("olmo2", {"head_dim": 1024}, "head size is 1024"),
        ("llama4_text", {}, "mask is neither causal"),
        ("mixtral", {"is_causal": False}, "bidirectional"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_config_of_a_full_size_model_is_enough_to_name_what_is_lacking(
    tmp_path, family, fields, mechanism
):
    with pytest.raises(EngineError, match=mechanism):
        check(tmp_path, family, **fields)


@pytest.mark.parametrize("family", ["gpt2", "qwen2_moe", "glm4_moe_lite"])
def test_what_transformers_serves_passes_but_not_with_cp(tmp_path, family):
    check(tmp_path, family)
    check(tmp_path, family, {"tp": 2, "pp": 2, "model_impl": "transformers"})
    with pytest.raises(EngineError, match="cp needs a native model"):
        check(tmp_path, family, {"cp": 2, "model_impl": "transformers"})


@pytest.fixture
def hub(tmp_path):
    """Serves `hub.folder` as any repository, and lists the files that were asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if server.refusal:
                self.send_response(server.refusal[0])
                self.send_header("X-Error-Code", server.refusal[1])
                self.end_headers()
                return
            path = urlsplit(self.path).path
            files = {each.name: each.read_bytes() for each in server.folder.iterdir()}
            if "/resolve/" in path:
                server.asked.add(name := path.rpartition("/")[2])
                body = files[name]
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                    for name, data in files.items()
                ]
                body = json.dumps(tree).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{digest(body)}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.refusal = tmp_path / "repository", set(), None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def client_of_hub(hub, monkeypatch):
    api = HfApi(f"http://127.0.0.1:{hub.server_port}", token=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("engine.models.gguf.hub.list_repo_files", api.list_repo_files)
    monkeypatch.setattr("huggingface_hub.snapshot_download", api.snapshot_download)


@pytest.mark.usefixtures("client_of_hub")
def test_a_terminal_gets_one_bar_and_none_once_the_files_are_there(
    hub, tmp_path, monkeypatch, capsys
):
    hub.folder.mkdir()
    (hub.folder / "model.safetensors").write_bytes(b"weights")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("engine.models.progress._DELAY", 1e-6)
    for expected in ({"Downloading a/b"}, set()):
        locate("a/b", weights=True, download_dir=str(tmp_path / "downloads"))
        lines = filter(None, map(str.strip, capsys.readouterr().err.splitlines()))
        assert {line.partition(":")[0] for line in lines} == expected


@pytest.mark.usefixtures("client_of_hub")
@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((401, "RepoNotFound"), "no model of that name"),
        ((401, "GatedRepo"), "it is gated.*HF_TOKEN"),
        ((404, "RevisionNotFound"), "no such --revision"),
    ],
)
def test_a_refusal_by_the_hub_is_put_in_words(hub, tmp_path, refusal, cause):
    hub.refusal = refusal
    for name in ("a/b", "a/b:Q8_0"):
        with pytest.raises(EngineError, match=f"'{name}' .*cannot be downloaded: .*{cause}"):
            locate(name, weights=False, download_dir=str(tmp_path))


def start_from(hub, home):
    """In a process of its own, since the hub's client reads its address on import."""
    settings = "device='cpu', kernels='reference', disk_cache=0, device_cache_tokens=256"
    code = f"from engine import LLM\nwith LLM('a/b', max_num_seqs=1, {settings}): pass"
    env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HOME": str(home), "HF_HUB_CACHE": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


@pytest.mark.full
def test_the_hub_is_not_asked_for_the_weights_of_a_refused_model(hub, tmp_path):
    AutoConfig.for_model("granite_swa", **COMMON).save_pretrained(hub.folder)
    (hub.folder / "model.safetensors").write_bytes(b"weights")
    assert "its attention has sinks" in start_from(hub, tmp_path / "home").stderr
    assert hub.asked == {"config.json"}


@pytest.mark.full
def test_a_model_that_passes_is_downloaded_and_started(hub, tmp_path):
    save(make_model("llama"), hub.folder)
    result = start_from(hub, tmp_path / "home")
    assert result.returncode == 0, result.stderr
    assert "model.safetensors" in hub.asked
