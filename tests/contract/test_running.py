"""Every engine, started on this CPU by its own command, as the protocol describes it."""

import json
import os
import urllib.error
import urllib.request

import pytest
from builtin.references import save_tiny_model
from support.serving import free_port, wait_for

from moorage import load_config, plan
from moorage.agent.processes import Process
from moorage.engines.protocol import Site
from moorage.engines.registry import ENGINES, engine_of
from moorage.spec.cluster import Cluster, Node

KEY = "the-engines-key"


class Running:
    def __init__(self, config, replica):
        self.replica, self.engine, self._port, self._lines = replica, engine_of(replica), free_port(), []
        model = config.models[replica.model]
        site = Site(self.engine.program(config.engines), model.source, "127.0.0.1", self._port, key=KEY)
        command = self.engine.command(replica, model, site)
        quiet = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        self.process = Process(command.argv, {**os.environ, **quiet, **command.env})

    def log(self):
        self._lines += self.process.take_lines()
        return self._lines

    def send(self, path, fields=None, key=KEY):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        body = fields and json.dumps(fields).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}{path}", body, headers)
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as refusal:
            return refusal.code, ""
        except OSError:
            assert self.process.exit_code() is None, "\n".join(self.log())
            return None, ""

    def probe(self, key=KEY):
        [request] = self.engine.probe("generate", self.replica.model)
        return self.send(request.path, dict(request.fields), key)[0]

    def metrics(self):
        return self.engine.parse_metrics(self.send("/metrics")[1])


@pytest.fixture(scope="module", params=ENGINES)
def running(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), hidden_size=128, head_dim=32)
    entry = {"model": str(folder), "engine": request.param, "max_model_len": 256, "concurrency": 4, "max_num_seqs": 4}
    engines = {"vllm": {"command": request.getfixturevalue("vllm_command")}} if request.param == "vllm" else {}
    config = load_config({"engines": engines, "models": {"m": entry}})
    node = Node("here", installations={request.param: ENGINES[request.param].detect(config.engines)})
    engine = Running(config, plan(config, Cluster((node,))).replicas[0])
    try:
        wait_for(lambda: engine.probe() == 200, timeout=300, every=0.5)
        yield engine
    finally:
        engine.process.kill()


def test_it_refuses_another_key(running):
    assert running.probe(key="another") == 401


def test_its_metrics_count_what_it_generates(running):
    before = wait_for(lambda: (metrics := running.metrics()).generation_tokens and metrics)
    assert running.probe() == 200
    after = wait_for(lambda: (metrics := running.metrics()).generation_tokens > before.generation_tokens and metrics)
    assert after.prompt_tokens > before.prompt_tokens
    assert 0 <= after.cache_usage <= 1


def test_its_log_and_metrics_show_the_cache_that_was_planned(running):
    planned = running.replica.kv_cache_tokens
    assert running.engine.parse_log(running.log()).kv_cache_tokens >= planned
    assert running.metrics().cache_tokens >= planned
