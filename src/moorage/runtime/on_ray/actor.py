"""The node agent as a Ray actor."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from moorage.runtime.agent import Agent, Sighting
from moorage.runtime.heartbeat import BEAT_SECONDS
from moorage.runtime.installed import installed_engines
from moorage.spec.config import Config

CUT_OFF_AFTER_SECONDS = 12
"""Longer than the controller waits for a node, so that it has already sent the traffic elsewhere."""


class RemoteAgent(Agent):
    """Stops its engines when the controller falls silent, so that no card is held by an engine that nobody owns."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._heard_at = time.monotonic()
        threading.Thread(target=self._stop_when_cut_off, daemon=True).start()

    def observe(self) -> dict[str, Sighting]:
        self._heard_at = time.monotonic()
        return super().observe()

    def _stop_when_cut_off(self) -> None:
        raylet = os.getppid()
        while os.getppid() == raylet:
            time.sleep(BEAT_SECONDS)
            if time.monotonic() - self._heard_at > CUT_OFF_AFTER_SECONDS:
                self.close()
        # An actor outlives its raylet, and Ray would take 14 s to tell the controller. Our exit tells it at once.
        self.close()
        os._exit(1)


def _on_node(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def start_agent(node_id: str, address: str) -> Any:
    return ray.remote(RemoteAgent).options(**_on_node(node_id)).remote(address)


def ask_for_software(node_id: str) -> "ray.ObjectRef[str]":
    return ray.remote(software_reader()).options(max_retries=0, **_on_node(node_id)).remote()


def ask_for_engines(node_id: str, config: Config) -> "ray.ObjectRef[dict[str, str]]":
    """A task and not a call to the agent, whose heartbeat a slow `vllm --version` would hold up."""
    return ray.remote(installed_engines).options(max_retries=0, **_on_node(node_id)).remote(config)


def software_reader() -> Callable[[], str]:
    """A nested function is sent as code, not by name, so it also runs on a node that lacks Moorage."""

    def software() -> str:
        import sys
        from importlib.metadata import distributions

        release = next((f"Moorage {found.version}" for found in distributions(name="moorage")), "no Moorage")
        return f"Python {sys.version_info.major}.{sys.version_info.minor} and {release}"

    return software
