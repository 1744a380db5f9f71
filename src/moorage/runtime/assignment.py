"""A planned replica with all that launching it takes."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from moorage.planning.room import Device
from moorage.runtime.sources import Sources
from moorage.spec.cluster import Cluster, Gpu
from moorage.spec.config import Config, ModelConfig
from moorage.spec.plan import Replica

CardId = tuple[str, int]
"""A node's name and a card's index on it."""


@dataclass(frozen=True)
class Part:
    """The ranks of a replica that are on one node."""

    node: str
    gpus: tuple[Gpu, ...] = ()
    cpu_threads: int | None = None
    """For each rank that computes on the CPU."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Assignment:
    """Its processes are made from this alone, so a change that needs new ones is a new assignment."""

    id: str
    replica: Replica
    model: ModelConfig
    sources: Sources
    parts: tuple[Part, ...]
    """Rank 0's first."""
    vllm_program: str = "vllm"
    stand_in: Replica | None = None
    """In a rehearsal, the replica that runs on the CPU in its place."""

    @property
    def nodes(self) -> list[str]:
        return [part.node for part in self.parts]

    @cached_property
    def cards(self) -> frozenset[CardId]:
        return frozenset((rank.node, rank.gpu) for rank in self.replica.ranks if rank.gpu is not None)

    @cached_property
    def demand(self) -> Mapping[Device, int]:
        """The bytes that it takes on each device."""
        demand: Counter[Device] = Counter()
        for rank in self.replica.ranks:
            demand[Device(rank.node, rank.gpu)] += rank.budget_bytes + rank.context_bytes
        return demand


def assign(
    replica: Replica,
    config: Config,
    cluster: Cluster,
    sources: Sources,
    beside: Sequence[Replica],
    stand_in: Replica | None = None,
) -> Assignment:
    """`beside` is every replica that will run, this one included."""
    nodes = {node.name: node for node in cluster.nodes}
    parts = []
    for name in dict.fromkeys(rank.node for rank in replica.ranks):
        cards = {gpu.index: gpu for gpu in nodes[name].gpus}
        gpus = tuple(cards[rank.gpu] for rank in replica.ranks if rank.node == name and rank.gpu is not None)
        # Threads that outnumber the cores spin against each other, so the node's ranks divide them.
        neighbours = sum(rank.node == name for other in beside for rank in other.ranks)
        threads = 1 if stand_in else None if gpus else max(int(nodes[name].cpus or 1) // neighbours, 1)
        parts.append(Part(name, () if stand_in else gpus, threads, config.node_env(name)))
    id_ = f"{replica.name}@{secrets.token_hex(4)}"
    model = config.models[replica.model]
    return Assignment(id_, replica, model, sources, tuple(parts), config.engines.vllm.command, stand_in)
