"""One machine, with no Ray."""

from collections.abc import Callable, Set
from dataclasses import replace
from typing import Concatenate

from moorage.runtime.agent import Agent
from moorage.runtime.assignment import CardId
from moorage.runtime.hardware import detect_cluster, driver_findings, read_gpus
from moorage.runtime.host import NodeError, P, T
from moorage.runtime.installed import installed_engines
from moorage.runtime.rehearsal import described_as
from moorage.spec.cluster import Cluster, Node
from moorage.spec.config import Config
from moorage.spec.findings import Finding


class LocalHost:
    def __init__(self, described: Cluster | None = None) -> None:
        """With `described`, its one node is where the card list comes from."""
        self.findings: tuple[Finding, ...] = ()
        self._described = described
        self._agent = Agent()
        self._node: Node | None = None

    def has_news(self) -> bool:
        return False

    def survey(self, config: Config) -> Cluster:
        # Memory is read once, before our own engines count as memory in use.
        self._node = self._node or detect_cluster(config).nodes[0]
        self.findings = () if self._described else tuple(driver_findings(read_gpus()))
        name = self._described.nodes[0].name if self._described else self._node.name
        node = replace(self._node, name=name, engines=installed_engines(config))
        return Cluster((described_as(node, self._described),))

    def hold(self, cards: Set[CardId]) -> None:
        """There is nobody to ask: the cards that this process can see are its own."""

    def address_of(self, node: str) -> str:
        return "127.0.0.1"

    def gpus_counted_on(self, node: str) -> int | None:
        return None

    async def call(self, node: str, method: Callable[Concatenate[Agent, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(self._agent, *args, **kwargs)
        except OSError as cause:
            raise NodeError(str(cause)) from cause

    def abandon(self, node: str) -> None:
        self._agent.close()

    def close(self) -> None:
        self._agent.close()
