"""The node agent as a Ray actor."""

import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from moorage.agent.agent import Agent, SyncReply, SyncRequest
from moorage.agent.examining import examine, unreachable
from moorage.agent.hardware import detect_node
from moorage.engines.registry import ask_engines
from moorage.gateway.admit.listener import allow_many_connections
from moorage.server.hosts.link import BEAT_SECONDS
from moorage.spec.checkup import NodeFacts
from moorage.spec.cluster import Node
from moorage.spec.config import Config, Engines
from moorage.spec.failure import Failure
from moorage.spec.findings import Code
from moorage.spec.installation import Installation

CUT_OFF_AFTER_SECONDS = 12
"""Longer than the server waits for a node, so that it has already sent the traffic elsewhere."""
_CUT_OFF = Failure(Code.NODE_LOST, f"its node stopped it after {CUT_OFF_AFTER_SECONDS} s with no word from the server")


class RemoteAgent:
    """Stops its engines when the server falls silent, so that no GPU is held by an engine that nobody owns."""

    def __init__(self, address: str) -> None:
        allow_many_connections()  # Each engine takes descriptors too.
        self._address = address
        self._agent = Agent(address)
        self._listener: socket.socket | None = None
        self._heard_at = time.monotonic()
        threading.Thread(target=self._stop_when_cut_off, daemon=True).start()

    def sync(self, request: SyncRequest) -> SyncReply:
        """It is the heartbeat too. The methods below may block, so none is called once this has been."""
        self._heard_at = time.monotonic()
        return self._agent.sync(request)

    def survey(self, config: Config) -> Node:
        return detect_node(config, None)

    def examine(self, config: Config) -> NodeFacts:
        return examine(config)

    def listen(self) -> int:
        """A port that other nodes can connect to, as an engine's ranks would."""
        self._listener = socket.create_server((self._address, 0), backlog=socket.SOMAXCONN)
        return int(self._listener.getsockname()[1])

    def unreachable(self, peers: Mapping[str, tuple[str, int]]) -> tuple[str, ...]:
        return unreachable(peers)

    def _stop_when_cut_off(self) -> None:
        raylet = os.getppid()
        while os.getppid() == raylet:
            time.sleep(BEAT_SECONDS)
            if time.monotonic() - self._heard_at > CUT_OFF_AFTER_SECONDS:
                self._agent.kill_engines(_CUT_OFF)
        # An actor outlives its raylet, and Ray would take 14 s to tell the server. Our exit tells it at once.
        self._agent.close()
        os._exit(1)


def _on_node(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def start_agent(node_id: str, address: str) -> Any:
    return ray.remote(RemoteAgent).options(**_on_node(node_id)).remote(address)


def ask_for_software(node_id: str) -> "ray.ObjectRef[str]":
    return ray.remote(software_reader()).options(max_retries=0, **_on_node(node_id)).remote()


def ask_for_engines(
    node_id: str, config: Config, read: Callable[[Engines], dict[str, Installation]]
) -> "ray.ObjectRef[dict[str, Installation]]":
    """A task and not a call to the agent, whose heartbeat a slow engine would hold up."""
    return ray.remote(read).options(max_retries=0, **_on_node(node_id)).remote(config.engines)


def ask_engines_gently(options: Engines) -> dict[str, Installation]:
    """Nothing sets the event: it ends with its task."""
    return ask_engines(options, threading.Event())


def software_reader() -> Callable[[], str]:
    """A nested function is sent as code, not by name, so it also runs on a node that lacks Moorage."""

    def software() -> str:
        import sys
        from importlib.metadata import distributions

        release = next((f"Moorage {found.version}" for found in distributions(name="moorage")), "no Moorage")
        return f"Python {sys.version_info.major}.{sys.version_info.minor} and {release}"

    return software
