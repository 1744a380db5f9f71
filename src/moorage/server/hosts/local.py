"""One machine, with no Ray."""

import secrets
import threading
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from moorage.agent.diagnosis import driver_findings, unusable_gpu_findings
from moorage.agent.examining import examine
from moorage.agent.hardware import detect_cluster
from moorage.agent.nvml import read_gpus
from moorage.controller.events import SurveyedNode
from moorage.controller.revision import engines_key
from moorage.engines.registry import ask_engines, detect_engines
from moorage.planning.rehearsal import described_as
from moorage.planning.room import Device
from moorage.server.hosts.host import Listener, NodeSurvey
from moorage.server.threads import in_background
from moorage.spec.checkup import NodeFacts
from moorage.spec.cluster import Cluster, Node
from moorage.spec.config import Config
from moorage.spec.installation import Installation
from moorage.spec.node_messages import NodeSpec
from moorage.spec.routes import Activity

if TYPE_CHECKING:
    from moorage.agent.agent import Agent
    from moorage.server.hosts.link import AgentLink

ADDRESS = "127.0.0.1"


@dataclass(frozen=True)
class _Session:
    id: str
    agent: "Agent"
    link: "AgentLink"

    def close(self) -> None:
        self.link.close()
        self.agent.close()


class LocalHost:
    def __init__(self, described: Cluster | None = None) -> None:
        """With `described`, its one node is where the list of GPUs comes from."""
        self._described = described
        self._listener: Listener | None = None
        self._lock = threading.Lock()
        self._node: Node | None = None
        self._session: _Session | None = None
        self._closed = threading.Event()

    def watch(self, listener: Listener) -> None:
        self._listener = listener

    def survey(self, configs: Sequence[Config]) -> NodeSurvey:
        config = configs[0]
        # Memory is read once, before our own engines count as memory in use.
        real = self._node or detect_cluster(config).nodes[0]
        by_key = {engines_key(each): each for each in configs}
        installations = {key: detect_engines(each.engines) for key, each in by_key.items()}
        name = self._described.nodes[0].name if self._described else real.name
        with self._lock:
            self._node = self._node or replace(real, name=name)
            if self._listener and not self._session and not self._closed.is_set():
                self._session = self._open_session(name, self._listener)
            session = self._session.id if self._session else ""
        node = described_as(replace(self._node, installations=installations[engines_key(config)]), self._described)
        surveyed = SurveyedNode(node, ADDRESS, session, installations)
        if self._described:
            return NodeSurvey((surveyed,), ())
        findings = (*driver_findings(read_gpus().problem), *unusable_gpu_findings(Cluster((node,)), config))
        return NodeSurvey((surveyed,), findings)

    def installations(self, config: Config, *, ask: bool = False) -> dict[str, Mapping[str, Installation]]:
        read = ask_engines if ask else detect_engines
        return {self._node.name: read(config.engines)} if self._node else {}

    def ask_meanwhile(self, config: Config) -> None:
        in_background(lambda: ask_engines(config.engines, self._closed))

    def lease(self, gpus: Set[Device]) -> frozenset[Device]:
        """There is nobody to ask: the GPUs that this process can see are its own."""
        return frozenset(gpus)

    def assign(self, node: str, session: str, spec: NodeSpec) -> None:
        if (current := self._session) and current.id == session:
            current.link.assign(spec)

    def share(self, activity: Mapping[str, Activity]) -> None:
        if current := self._session:
            current.link.share(activity)

    def examine(self, config: Config) -> list[NodeFacts]:
        return [examine(config)]

    def close(self) -> None:
        self._closed.set()
        self._end_session()

    def _open_session(self, name: str, listener: Listener) -> _Session:
        # Imported here, since `doctor` needs no agent and also runs where one cannot.
        from moorage.agent.agent import Agent
        from moorage.gateway.admit.listener import allow_many_connections
        from moorage.server.hosts.link import AgentLink

        allow_many_connections()  # Each engine takes descriptors too.
        id_ = secrets.token_hex(8)
        link = AgentLink(name, id_, listener)
        agent = Agent(ADDRESS, link.wake)
        link.start(agent.sync, partial(self._lose, name, id_, listener))
        return _Session(id_, agent, link)

    def _lose(self, name: str, session: str, listener: Listener, why: str) -> None:
        """Only a fault of our own comes to this. The next survey starts another agent."""
        listener.lost(name, session, why)
        self._end_session()
        listener.has_news()

    def _end_session(self) -> None:
        with self._lock:
            session, self._session = self._session, None
        if session:
            session.close()
