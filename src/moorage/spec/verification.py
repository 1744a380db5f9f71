"""What `verify` found: for each replica, the plan beside what its engine measured."""

from dataclasses import dataclass
from typing import Any

from moorage.spec.findings import Report
from moorage.spec.measurement import Measurement

_COMPARED = ("weights_bytes", "kv_cache_bytes", "kv_cache_tokens")


@dataclass(frozen=True)
class ReplicaResult:
    model: str
    index: int
    started: bool
    planned: Measurement
    """What the plan expects the engine to measure."""
    promised: Measurement
    """The planned cache less its margin."""
    measured: Measurement

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "index": self.index,
            "started": self.started,
            "planned": {key: getattr(self.planned, key) for key in _COMPARED},
            "measured": {key: getattr(self.measured, key) for key in _COMPARED},
        }


@dataclass(frozen=True)
class Verification(Report):
    """There are no replicas when the plan itself was refused."""

    replicas: tuple[ReplicaResult, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return Report(self.findings).to_dict() | {"replicas": [replica.to_dict() for replica in self.replicas]}
