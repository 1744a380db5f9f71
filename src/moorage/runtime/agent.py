"""The node agent: the only code that starts engines. An object on this machine, an actor on a Ray node.

While it serves, every method returns at once; the controller learns what came of it from `observe`.
"""

import os
import socket
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import psutil

from moorage.runtime.examining import examine, unreachable
from moorage.runtime.fetcher import Fetch, Fetcher
from moorage.runtime.hardware import detect_node
from moorage.runtime.order import Order, Surroundings, command_for, secrets_in
from moorage.runtime.processes import Process
from moorage.runtime.sources import Source
from moorage.spec.checkup import NodeFacts
from moorage.spec.cluster import Node
from moorage.spec.config import Config

KILL_AFTER_SECONDS = 10
"""How long an engine has between SIGTERM and SIGKILL."""


@dataclass(frozen=True)
class Sighting:
    """One engine since the last look."""

    lines: list[str]
    exit_code: int | None
    gone: bool
    """Every process has ended. The agent says so once, and then forgets the engine."""


@dataclass
class _Engine:
    process: Process
    files: ExitStack = field(default_factory=ExitStack)
    kill_at: float = float("inf")


class Agent:
    def __init__(self, address: str = "127.0.0.1") -> None:
        self._address = address
        self._engines: dict[str, _Engine] = {}
        self._fetcher = Fetcher()
        self._recent_ports: list[int] = []
        self._door: socket.socket | None = None

    def survey(self, config: Config, cuda_visible_devices: str | None) -> Node:
        return detect_node(config, cuda_visible_devices)

    def examine(self, config: Config) -> NodeFacts:
        return examine(config)

    def open_door(self) -> int:
        """A port that other nodes can knock at, as an engine's ranks would."""
        self._door = socket.create_server((self._address, 0), backlog=socket.SOMAXCONN)
        return int(self._door.getsockname()[1])

    def knock(self, doors: Mapping[str, tuple[str, int]]) -> tuple[str, ...]:
        return unreachable(doors)

    def fetch(self, source: Source, token: str | None) -> Fetch:
        return self._fetcher.poll(source, token)

    def free_port(self) -> int:
        """An engine takes a while to bind its port, so one that was just handed out is not free either."""
        while True:
            with socket.create_server((self._address, 0)) as probe:
                port: int = probe.getsockname()[1]
            if port not in self._recent_ports:
                self._recent_ports = [port, *self._recent_ports[:255]]
                return port

    def start(self, engine_id: str, order: Order) -> int:
        with ExitStack() as files:
            template = order.assignment.model.chat_template
            file = _write_temporary(template, files) if template else None
            node = Surroundings(self._address, self._interface(), os.environ, self._fetcher.folder_of, file)
            command = command_for(order, node)
            process = Process(command.argv, command.env, secrets_in(command.env))
            self._engines[engine_id] = _Engine(process, files.pop_all())
        return process.pid

    def pids(self, engine_id: str) -> list[int]:
        return self._engines[engine_id].process.pids() if engine_id in self._engines else []

    def stop(self, engine_id: str, grace: float = KILL_AFTER_SECONDS) -> bool:
        """Returns whether there was such an engine."""
        if engine := self._engines.get(engine_id):
            engine.process.terminate()
            engine.kill_at = min(engine.kill_at, time.monotonic() + grace)
        return engine is not None

    def observe(self) -> dict[str, Sighting]:
        self._fetcher.end_abandoned()
        sightings = {engine_id: _look_at(engine) for engine_id, engine in self._engines.items()}
        for engine_id in [engine_id for engine_id, sighting in sightings.items() if sighting.gone]:
            self._engines.pop(engine_id).files.close()
        return sightings

    def close(self) -> None:
        """Kill everything, at once."""
        self._fetcher.end_abandoned(after=0)
        if self._door:
            self._door.close()
        for engine in list(self._engines.values()):
            engine.process.kill()
            engine.files.close()

    def _interface(self) -> str | None:
        named = psutil.net_if_addrs().items()
        return next((name for name, found in named if any(each.address == self._address for each in found)), None)


def _look_at(engine: _Engine) -> Sighting:
    if time.monotonic() >= engine.kill_at:
        engine.process.kill()
    gone = engine.process.is_gone()
    exit_code = engine.process.exit_code()
    return Sighting(engine.process.take_lines(), exit_code, gone)


def _write_temporary(text: str, files: ExitStack) -> str:
    file = files.enter_context(tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="moorage-", suffix=".jinja"))  # noqa: SIM115
    file.write(text)
    file.flush()
    return file.name
