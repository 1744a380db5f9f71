"""Downloads, against a small hub on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.scripted_engine import starts
from support.serving import moorage, served, tiny_model, wait_for, write_config

COMMIT = "c" * 40
TOKEN = "hf_a_private_token"
WEIGHTS = "model.safetensors"


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.claimed_sizes, self.gated, self.fetched = files, {}, False, []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.partition("/resolve/")[2].partition("/")[2]
        if "/org/tiny" not in self.path:
            self._send(404, **{"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/models/"):
            info = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            self._send(200, json.dumps(info).encode())
        elif hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._send(401, **{"X-Error-Code": "GatedRepo"})
        elif name not in hub.files or "Range" in self.headers:
            self._send(404, **{"X-Error-Code": "EntryNotFound"})
        else:
            hub.fetched += [name] * (self.command == "GET")
            self._send(200, hub.files[name], hub.claimed_sizes.get(name))

    do_HEAD = do_GET  # noqa: N815

    def _send(self, status, body=b"", size=None, **headers):
        self.send_response(status)
        usual = {"Content-Length": size or len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(body) * (self.command == "GET"), 2**23):
            self.wfile.write(body[start : start + 2**23])
            time.sleep(0.2 * (len(body) > 2**23))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    config = Path(tiny_model(tmp_path), "config.json").read_bytes()
    with Hub({"config.json": config, WEIGHTS: bytes(2**25), "pytorch_model.bin": b"twice", "onnx/m.onnx": b"x"}) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub" / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        yield hub
        hub.shutdown()


def refusal(hub, scripted, folder, model="org/tiny", **env):
    done = moorage("serve", write_config(folder, scripted(chat={"model": model})), "--port", 0, env=hub.env | env)
    assert done.returncode in (1, 2)
    assert WEIGHTS not in hub.fetched
    assert "Traceback" not in done.stderr
    return done.stderr


def test_two_replicas_share_one_download_of_only_the_files_needed(hub, scripted, tmp_path):
    hub.gated, config = True, scripted(chat={"model": "org/tiny", "replicas": 2})
    with served(tmp_path, config, env=hub.env | {"HF_TOKEN": TOKEN}) as server:
        wait_for(lambda: "Serving at" in server.output)
        assert "downloading org/tiny 0% of 32 MiB" in server.output
        assert TOKEN not in server.output
    assert sorted(hub.fetched) == ["config.json", WEIGHTS]
    assert {Path(start["argv"][1]).name for start in starts(tmp_path)} == {COMMIT}

    with served(tmp_path, config, env=hub.env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert server.ask("chat")


def test_a_tokenizer_that_was_fetched_once_is_found_offline(hub, scripted, tmp_path):
    for offline in "01":
        with served(tmp_path, scripted(chat={"tokenizer": "org/tiny"}), env=hub.env | {"HF_HUB_OFFLINE": offline}):
            words = starts(tmp_path)[-1]["argv"]
            assert Path(words[words.index("--tokenizer") + 1]).name == COMMIT
    assert hub.fetched == ["config.json"]


def test_verify_fetches_no_weights_but_notices_when_there_are_none(hub, scripted, tmp_path):
    file = write_config(tmp_path, scripted(chat={"model": "org/tiny", "max_model_len": 512, "concurrency": 1}))
    assert moorage("verify", file, env=hub.env).returncode == 0
    assert hub.fetched == ["config.json"]

    hub.files = {"config.json": hub.files["config.json"], "model.gguf": b"x"}
    done = moorage("verify", file, env=hub.env)
    assert done.returncode == 1
    assert "holds no weights that an engine can load" in done.stdout


def test_a_missing_model_is_named(hub, scripted, tmp_path):
    assert "error[model-not-found]" in refusal(hub, scripted, tmp_path, "org/other")


def test_a_gated_model_asks_for_a_token(hub, scripted, tmp_path):
    hub.gated = True
    assert "HF_TOKEN" in refusal(hub, scripted, tmp_path)


def test_a_disk_too_small_is_found_before_the_weights_are_fetched(hub, scripted, tmp_path):
    hub.claimed_sizes[WEIGHTS] = 2**50
    message = refusal(hub, scripted, tmp_path)
    assert "error[disk-full]" in message
    assert "needs 1,024.0 TiB" in message


def test_a_repository_without_weights_is_named(hub, scripted, tmp_path):
    hub.files = {"config.json": hub.files["config.json"], "model.gguf": b"x"}
    assert "holds no weights that an engine can load" in refusal(hub, scripted, tmp_path)
