"""Traffic through faults and changes, on a real three-node Ray cluster with scripted engines."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from support.cards import H100
from support.ray_cluster import ray_cluster, signal_all
from support.scripted_engine import counted, starts
from support.serving import is_alive, served, tiny_model, wait_for

NODES = ("a", "b", "c")
MODELS = ("chat", "code")
FAULTS = ("kill_engine", "freeze_engine", "kill_node", "freeze_node")
CLIENTS = 12
PATIENCE_SECONDS = 120
"""A request that takes longer counts as hung."""


@dataclass
class Tally:
    whole: int = 0
    broken: list = field(default_factory=list)
    slowest_seconds: float = 0
    done: Counter = field(default_factory=Counter)
    seconds_to_leave: dict = field(default_factory=dict)
    """For each kind of fault, how long each victim stayed in service."""
    leaked_processes: list = field(default_factory=list)
    leaked_leases: float = 0


class Chaos:
    def __init__(self, cluster, fake_cards, command, folder, seed):
        self._cluster, self._fake_cards, self._command, self._folder = cluster, fake_cards, command, folder
        self._random = random.Random(seed)
        self._versions = dict.fromkeys(MODELS, 0)
        self.server = None
        self.tally = Tally()

    def add_node(self, name):
        self._cluster.add(name, self._fake_cards(H100, H100, node=name))

    def config(self):
        def model(name):
            env = {"SCRIPTED_RECORD": str(self._folder), "SCRIPTED_DELAY": 0.02, "VERSION": self._versions[name]}
            size = {"replicas": 3, "gpu_memory_utilization": 0.2}
            return {"model": tiny_model(self._folder), **size, "timeouts": {"stall": "4s"}, "env": env}

        return {"engines": {"vllm": {"command": self._command}}, "models": {name: model(name) for name in MODELS}}

    def apply(self):
        self._versions[self._random.choice(MODELS)] += 1
        code, outcome = self.server.apply(self._folder, self.config())
        assert code == 0, outcome

    def kill_engine(self):
        self._strike_engine("kill_engine", signal.SIGKILL)

    def freeze_engine(self):
        self._strike_engine("freeze_engine", signal.SIGSTOP)

    def kill_node(self):
        node, _ = self._strike_node("kill_node", signal.SIGKILL)
        self.add_node(node)

    def freeze_node(self):
        _, processes = self._strike_node("freeze_node", signal.SIGSTOP)
        signal_all(processes, signal.SIGCONT)

    def wait_until_healed(self):
        def healed():
            status = self.server.status()
            ready = [replica["state"] for replica in status["replicas"]] == ["ready"] * 3 * len(MODELS)
            return ready and len(status["nodes"]) == len(NODES) + 1

        wait_for(healed, PATIENCE_SECONDS, every=0.2)

    def _strike_engine(self, kind, number):
        pid = self._random.choice(self.server.pids())
        os.kill(pid, number)
        self._time(
            kind, lambda: all(pid not in each["pids"] or each["state"] != "ready" for each in self.server.replicas())
        )

    def _strike_node(self, kind, number):
        """Any node in use that does not hold all of some model."""
        replicas = self.server.replicas()
        homes = [{each["ranks"][0]["node"] for each in replicas if each["model"] == model} for model in MODELS]
        node = self._random.choice(sorted(node for node in set().union(*homes) if {node} not in homes))
        processes = self._cluster.processes_of(node)
        signal_all(processes, number)
        self._time(kind, lambda: node not in [each["name"] for each in self.server.status()["nodes"]])
        return node, processes

    def _time(self, kind, is_out_of_service):
        began = time.monotonic()
        wait_for(is_out_of_service)
        self.tally.seconds_to_leave.setdefault(kind, []).append(time.monotonic() - began)

    @contextmanager
    def traffic(self, at_least):
        done, lock, tally = threading.Event(), threading.Lock(), self.tally

        def client(seed):
            choose = random.Random(seed)
            while not done.is_set() or tally.whole + len(tally.broken) < at_least:
                model, tokens, began = choose.choice(MODELS), choose.randint(5, 40), time.monotonic()
                try:
                    ask = self.server.stream if choose.random() < 0.7 else self.server.ask
                    text = "".join(ask(model, tokens, timeout=PATIENCE_SECONDS))
                except Exception as failure:  # noqa: BLE001  Whatever it is, it is counted and shown.
                    text = repr(failure)
                with lock:
                    tally.slowest_seconds = max(tally.slowest_seconds, time.monotonic() - began)
                    tally.whole += text == counted(tokens)
                    tally.broken += [text] * (text != counted(tokens))

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
            try:
                yield
            except BaseException:
                at_least = 0
                raise
            finally:
                done.set()
        for each in clients:
            each.result()


def run_chaos(fake_cards, command, folder, *, seed, requests, faults, applies):
    events = [FAULTS[number % len(FAULTS)] for number in range(faults)] + ["apply"] * applies
    random.Random(seed).shuffle(events)
    with ray_cluster() as cluster:
        chaos = Chaos(cluster, fake_cards, command, folder, seed)
        cluster.add("head")
        for name in NODES:
            chaos.add_node(name)
        with served(folder, chaos.config(), "--ray", cluster.address, env=cluster.env) as chaos.server:
            with chaos.traffic(requests):
                for event in events:
                    getattr(chaos, event)()
                    chaos.wait_until_healed()
                    chaos.tally.done[event] += 1
            strays = {start["pid"] for start in starts(folder)} - set(chaos.server.pids())
            chaos.tally.leaked_processes += filter(_is_engine, strays)
        time.sleep(2)  # Ray's count of used GPUs lags a release.
        chaos.tally.leaked_processes += filter(_is_engine, (start["pid"] for start in starts(folder)))
        chaos.tally.leaked_leases = cluster.gpus_in_use()
    return chaos.tally


def _is_engine(pid):
    """Over a long run the kernel gives old ids to new processes."""
    return is_alive(pid) and "scripted_engine" in " ".join(psutil.Process(pid).cmdline())
