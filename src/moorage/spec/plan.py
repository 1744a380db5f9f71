"""A plan: every replica, where its ranks go, and the memory each may use."""

from dataclasses import dataclass
from typing import Any

from moorage.spec.cluster import Cluster
from moorage.spec.config import Dtype, Runner
from moorage.spec.findings import Report


@dataclass(frozen=True)
class Rank:
    """One process of a replica. Its budget holds the weights, the overhead and the cache."""

    node: str
    gpu: int | None
    """The card's index on its node, or None for a rank that lives in RAM."""
    budget_bytes: int
    weights_bytes: int
    overhead_bytes: int
    kv_cache_bytes: int
    margin_bytes: int
    """The part of the cache that is not counted on, in case the estimate is wrong."""
    context_bytes: int
    """What the process takes on the card outside its budget."""


@dataclass(frozen=True)
class Replica:
    model: str
    index: int
    engine: str
    engine_version: str
    revision: str | None
    """The hub commit that every rank loads; None for a folder."""
    runner: Runner
    dtype: Dtype
    tensor_parallel_size: int
    pipeline_parallel_size: int
    layers_per_stage: tuple[int, ...]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enforce_eager: bool
    gpu_memory_utilization: float | None
    """Its share of each card; None in RAM."""
    kv_cache_tokens: int
    ranks: tuple[Rank, ...]
    """Stage by stage."""

    @property
    def name(self) -> str:
        return f"{self.model}/{self.index}"


@dataclass(frozen=True)
class Plan(Report):
    """When the verdict is `fails`, there are no replicas and the findings say why."""

    replicas: tuple[Replica, ...]
    cluster: Cluster

    @property
    def gpus_used(self) -> int:
        return len({(rank.node, rank.gpu) for each in self.replicas for rank in each.ranks if rank.gpu is not None})

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        del fields["cluster"]
        return fields | {"gpus_used": self.gpus_used}
