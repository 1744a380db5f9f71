"""Where agents live. The controller sees this machine and a Ray cluster through the same few calls."""

from collections.abc import Callable, Set
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from moorage.runtime.agent import Agent
from moorage.runtime.assignment import CardId
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import Finding

P = ParamSpec("P")
T = TypeVar("T")


class NodeError(Exception):
    """A node did not do what it was asked: it is gone, or its system refused."""


class Host(Protocol):
    findings: tuple[Finding, ...]
    """What the last survey noticed."""

    def has_news(self) -> bool:
        """Whether a survey could find a node that the last one did not. Blocks."""

    def survey(self, config: Config) -> Cluster:
        """The nodes that answer, with the cards that we hold or could. Blocks."""

    def hold(self, cards: Set[CardId]) -> None:
        """Hold exactly these cards, or change nothing and raise `CannotRunError`. Blocks."""

    def address_of(self, node: str) -> str: ...

    def gpus_counted_on(self, node: str) -> int | None:
        """By whoever leases them to us, if anyone does."""

    async def call(self, node: str, method: Callable[Concatenate[Agent, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a node's agent. Calls to one node run in the order they were made."""

    def abandon(self, node: str) -> None:
        """Give up on a node's agent and its engines. A later survey may find the node again."""

    def close(self) -> None: ...
