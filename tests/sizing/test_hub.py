"""The hub's real client against a small hub on loopback. It reads its settings at import, so each read is a process."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sizing.builders import ENCODER, LLAMA_8B

COMMIT = "c0ffee" * 6 + "c0ff"
READ = """
import sys
from moorage.sizing import hub
from moorage.spec.config import ModelConfig
from moorage.spec.findings import InputError

hub.DEADLINE_SECONDS = float(sys.argv[2])
try:
    shape = hub.read_model(ModelConfig.model_validate_json(sys.argv[1]))
    print(shape.revision, "weighed" if shape.weighed else "counted", *sorted(shape.chat.marks))
except InputError as failure:
    print(failure.findings[0].code, failure.findings[0].location.path)
"""


def repository(config):
    tensors = {f"layers.{index}.w": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]} for index in range(32)}
    header = json.dumps(tensors).encode()
    return {"config.json": json.dumps(config).encode(), "model.safetensors": len(header).to_bytes(8, "little") + header}


CHAT = {"tokenizer_config.json": b'{"chat_template": "[TOOL_CALLS]"}', "chat_template.jinja": b"<tool_call>"}
REPOSITORIES = {
    "org/chat": repository(LLAMA_8B) | CHAT,
    "org/embedder": repository(LLAMA_8B | ENCODER) | CHAT,
    "org/tokenizer": {"tokenizer_config.json": b'{"chat_template": "<think>"}'},
    "org/open": repository(LLAMA_8B),
    "org/gated": repository(LLAMA_8B),
    "org/novel": repository(LLAMA_8B | {"model_type": "novel"}),
    "org/broken": repository(LLAMA_8B | {"hidden_size": 0}),
    "org/gguf": {},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.server.fault == "silent":
            return self.server.closing.wait()
        if self.server.fault:
            return self.reply(503)
        owner, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        files = REPOSITORIES.get(f"{owner}/{name}")
        if files is None:
            return self.reply(404, error="RepoNotFound")
        if rest and rest[1] not in ("main", COMMIT):
            return self.reply(404, error="RevisionNotFound")
        if self.path.startswith("/api/"):
            listing = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            return self.reply(200, json.dumps(listing).encode())
        if name == "gated" and self.headers["Authorization"] != "Bearer granted":
            return self.reply(401, error="GatedRepo")
        return self.reply(200, files[rest[2]]) if rest[2] in files else self.reply(404, error="EntryNotFound")

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": f'"{len(body)}"',
            "X-Repo-Commit": COMMIT,
            "X-Error-Code": error,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fault, server.closing, server.asked = None, threading.Event(), []

    def read(model, env=None, deadline=60, **keys):
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = [sys.executable, "-c", READ, json.dumps({"model": model, **keys}), str(deadline)]
        done = subprocess.run(command, env=others | ours | (env or {}), capture_output=True, text=True, timeout=90)
        assert done.stderr == ""
        return done.stdout.strip()

    server.read = read
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_a_model_read_once_is_still_read_offline_and_while_the_hub_fails(hub):
    answers = [hub.read("org/open"), hub.read("org/open", {"HF_HUB_OFFLINE": "1"})]
    for hub.fault in ("failing", "silent"):
        answers.append(hub.read("org/open"))
    assert answers == [f"{COMMIT} counted"] * 4


def test_a_template_is_fetched_once_and_only_for_a_model_that_generates(hub):
    assert hub.read("org/embedder") == f"{COMMIT} counted"
    assert not any(file in path for path in hub.asked for file in CHAT)
    assert hub.read("org/chat") == f"{COMMIT} counted <tool_call>"
    hub.asked.clear()
    assert hub.read("org/chat") == f"{COMMIT} counted <tool_call>"
    assert [path for path in hub.asked if "org/chat" in path] == ["/api/models/org/chat"]


def test_another_tokenizer_brings_its_own_template(hub):
    assert hub.read("org/chat", tokenizer="org/tokenizer") == f"{COMMIT} counted <think>"
    assert hub.read("org/chat", tokenizer="org/absent") == f"{COMMIT} counted"


def test_an_unknown_architecture_is_weighed_without_its_weights(hub):
    assert hub.read("org/novel") == f"{COMMIT} weighed"


def test_a_gated_model_needs_its_token(hub):
    assert hub.read("org/gated") == "model-gated model"
    assert hub.read("org/gated", {"HF_TOKEN": "granted"}) == f"{COMMIT} counted"


@pytest.mark.parametrize(
    ("model", "keys", "answer"),
    [
        ("org/absent", {}, "model-not-found model"),
        ("org/cut-short-", {}, "model-not-found model"),
        ("org/gguf", {}, "model-not-found model"),
        ("org/open", {"revision": "v9"}, "model-not-found revision"),
        ("org/open", {"env": {"HF_HUB_OFFLINE": "1"}}, "model-not-found model"),
        ("org/open", {"adapters": {"tuned": "org/absent"}}, "model-not-found adapters"),
        ("org/broken", {}, "model-config-invalid model"),
    ],
)
def test_what_is_missing_is_blamed_on_its_key(hub, model, keys, answer):
    assert hub.read(model, **keys) == answer


@pytest.mark.parametrize("fault", ["failing", "silent"])
def test_a_hub_that_does_not_answer_meets_our_own_deadline(hub, fault):
    hub.fault = fault
    assert hub.read("org/open", {"HF_HUB_ETAG_TIMEOUT": "100000"}, deadline=1) == "hub-unreachable model"
