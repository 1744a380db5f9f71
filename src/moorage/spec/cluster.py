"""Hardware, whether detected or described."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """A kind of GPU. Two cards are equal when they can stand in for one another."""

    name: str
    total_bytes: int
    """What torch reports, which is what a share is a fraction of: the size on the box less the driver's part."""
    compute_capability: float | None
    """None for a card that was described without one; rules that need it are then not applied."""


@dataclass(frozen=True)
class Gpu:
    index: int
    card: Card
    used_bytes: int = 0
    """Held by processes that are not ours."""
    uuid: str | None = None


@dataclass(frozen=True)
class Node:
    name: str
    gpus: tuple[Gpu, ...] = ()
    cpus: float | None = None
    memory_bytes: int | None = None
    """RAM that engines may use. Like `cpus` and `resources`, it is unchecked when None."""
    resources: Mapping[str, float] | None = None
    engines: Mapping[str, str] | None = None
    """The version of each engine installed on a detected node; None on a described one."""


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]

    @property
    def has_gpus(self) -> bool:
        """Without any, RAM is the device that gets planned."""
        return any(node.gpus for node in self.nodes)
