"""One machine, with no Ray."""

from collections.abc import Callable, Set
from typing import Concatenate

from moorage.runtime.agent import Agent
from moorage.runtime.assignment import CardId
from moorage.runtime.host import NodeError, P, T
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import Finding


class LocalHost:
    def __init__(self) -> None:
        self.findings: tuple[Finding, ...] = ()
        self._agent = Agent()

    def survey(self, config: Config) -> Cluster:
        return Cluster((self._agent.survey(config),))

    def hold(self, cards: Set[CardId]) -> None:
        """There is nobody to ask: the cards that this process can see are its own."""

    def address_of(self, node: str) -> str:
        return "127.0.0.1"

    async def call(self, node: str, method: Callable[Concatenate[Agent, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(self._agent, *args, **kwargs)
        except OSError as cause:
            raise NodeError(str(cause)) from cause

    def abandon(self, node: str) -> None:
        self._agent.close()

    def close(self) -> None:
        self._agent.close()
