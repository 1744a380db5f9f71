"""A small hub on loopback, for the hub's real client. Every repository called `org/tiny...` has the same files."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOKEN = "hf_a_private_token"
WEIGHTS, TOKENIZER = "model.safetensors", "tokenizer.json"
PIECE_BYTES = 2**23


class Hub(ThreadingHTTPServer):
    def __init__(self, files, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.commit, self.claimed_sizes, self.gated, self.fetched = files, "c" * 40, {}, False, []
        self.fault = lambda path: None
        """Gives a status and its headers for each request that is to fail."""
        self.asked = []
        """The time, path and token of each request."""
        self.is_listed = True
        self.may_finish = threading.Event()
        """Until then, a large file stops after two pieces."""
        self.may_finish.set()
        self.cache = Path(folder, "hub", "cache")
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.cache.parent),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }

    def fail(self, status, only="", **headers):
        self.fault = lambda path: (status, headers) if only in path else None

    def mend(self):
        self.fault = lambda path: None

    def snapshot(self):
        return self.cache / "models--org--tiny" / "snapshots" / self.commit

    def partial_files(self):
        return list(self.cache.glob("*/blobs/*.incomplete"))

    def handle_error(self, *_):
        """A download that is ended breaks its connection."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.partition("/resolve/")[2].partition("/")[2]
        hub.asked.append((time.monotonic(), self.path, self.headers["Authorization"]))
        if fault := hub.fault(self.path):
            self._send(fault[0], **fault[1])
        elif "/org/tiny" not in self.path:
            self._send(404, **{"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/models/"):
            files = [{"rfilename": name} for name in hub.files if hub.is_listed]
            self._send(200, json.dumps({"id": "org/tiny", "sha": hub.commit, "siblings": files}).encode())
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
        digest = hashlib.sha256(body).hexdigest()
        usual = {"Content-Length": size or len(body), "X-Repo-Commit": self.server.commit, "ETag": digest}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(body) * (self.command == "GET"), PIECE_BYTES):
            if start == 2 * PIECE_BYTES:
                self.server.may_finish.wait()
            self.wfile.write(body[start : start + PIECE_BYTES])

    def log_message(self, *_):
        pass


@contextmanager
def small_hub(config, folder):
    """`config` is the bytes of config.json."""
    files = {"config.json": config, TOKENIZER: b"{}", WEIGHTS: bytes(4 * PIECE_BYTES)}
    clutter = {"pytorch_model.bin": b"twice", "onnx/m.onnx": b"x", "trainer_state.json": b"[]"}
    with Hub(files | clutter, folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.may_finish.set()
            hub.shutdown()
