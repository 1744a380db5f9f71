"""Two built-in engines on one device, measured under load. The steps are the same on a GPU and in RAM."""

import json
import os
import shlex
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from support.made_model import text_of
from support.serving import ADMIN_TOKEN, ROOT, served, write_config

ANSWER_TOKENS = 16
ROUNDS = 3


@dataclass(frozen=True)
class Checkout:
    """This checkout's `moorage`, on a Python that need not have it installed."""

    command: str
    env: dict

    def report(self, *words, exit_codes=(0,)):
        """The JSON that a command prints."""
        env = {**os.environ, "MOORAGE_ADMIN_TOKEN": ADMIN_TOKEN, **self.env}
        done = subprocess.run([self.command, *map(str, words), "--json"], env=env, capture_output=True, text=True)
        assert done.returncode in exit_codes, done.stdout + done.stderr
        return json.loads(done.stdout)


def uninstalled_checkout(folder):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    # The built-in engine's release is read from the package's metadata.
    metadata = folder / f"moorage-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: moorage\nVersion: {version}\n")
    command = folder / "moorage"
    run = shlex.join([sys.executable, "-P", "-c", "from moorage.cli.main import main; raise SystemExit(main())"])
    command.write_text(f'#!/bin/sh\nexec {run} "$@"\n')
    command.chmod(0o755)
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(folder), os.environ.get("PYTHONPATH")]))
    return Checkout(str(command), {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"})


@dataclass(frozen=True)
class Measured:
    replica: dict
    """As `status --json` gives it."""
    peak_bytes: int
    """What it added to the memory in use."""

    @property
    def rank(self):
        return self.replica["ranks"][0]

    @property
    def allowed_bytes(self):
        return self.rank["budget_bytes"] + self.rank["context_bytes"]


def verify_two_engines(folder, checkout, first, second):
    """The report of `moorage verify`, whatever its verdict."""
    config = write_config(folder, {"models": {"first": first, "second": second}})
    return checkout.report("verify", config, exit_codes=(0, 1))


def assert_as_planned(report):
    assert report["verdict"] == "runs", report["findings"]
    assert [each["started"] for each in report["replicas"]] == [True, True]
    for each in report["replicas"]:
        assert each["measured"] == pytest.approx(each["planned"], rel=0.02)


def measure_two_engines(folder, checkout, first, second, bytes_in_use, *, clients):
    """Serves `first` under load, and then `second` beside it with both under load.

    They come one after the other because in a container NVML cannot tell which process is which.
    `bytes_in_use(pids)` is the memory in use on the device while those engines run.
    """
    idle = bytes_in_use([])
    models = {"first": first, "second": second}
    with served(folder, {"models": {"first": first}}, env=checkout.env, command=checkout.command) as server:
        alone = _peak_under_load(server, bytes_in_use, clients)
        pids = server.pids()
        checkout.report("apply", write_config(folder, {"models": models}), "--url", server.url)
        server.wait_until_ready()
        together = _peak_under_load(server, bytes_in_use, clients)
        assert server.pids("first") == pids
        assert not any(replica["restarts"] for replica in server.replicas())
        peaks = alone - idle, together - alone
        return [Measured(server.replicas(name)[0], peak) for name, peak in zip(models, peaks, strict=True)]


def _peak_under_load(server, bytes_in_use, clients):
    """Every request is of the greatest length, and no two share a prefix."""
    pids, requests = server.pids(), server.replicas() * clients

    def ask(number, replica):
        prompt = text_of(replica["max_model_len"] - ANSWER_TOKENS, first=number)
        server.client.completions.create(model=replica["model"], prompt=prompt, max_tokens=ANSWER_TOKENS)

    with ThreadPoolExecutor(len(requests)) as pool:
        return max(bytes_in_use(pids) for _ in pool.map(ask, range(ROUNDS * len(requests)), requests * ROUNDS))
