"""What should run. The controller holds one intent at a time, and a rollback is a return to an earlier one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from moorage.planning.problem import Problem
from moorage.runtime.assignment import Assignment, assign
from moorage.runtime.rehearsal import stand_in_for
from moorage.runtime.sources import Sources
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import Code, Finding, Severity
from moorage.spec.plan import Replica


@dataclass(frozen=True)
class Deployment:
    """A config with all that was looked up for it."""

    config: Config
    shapes: Mapping[str, ModelShape]
    sources: Mapping[str, Sources]
    rehearsed: bool = False


@dataclass(frozen=True)
class Intent:
    deployment: Deployment
    assignments: Mapping[str, Assignment] = field(default_factory=dict)
    lengths: Mapping[str, int] = field(default_factory=dict)
    """Each model's `max_model_len`, which stays while it serves."""
    remarks: tuple[Finding, ...] = ()
    """The plan's warnings."""
    left_out: frozenset[str] = frozenset()
    """The models that were accepted with no replica. They start if room appears, and nothing waits for them."""

    def with_replicas(self, cluster: Cluster, kept: Sequence[Assignment], added: Sequence[Replica]) -> Self:
        config, shapes = self.deployment.config, self.deployment.shapes
        assignments = [replace(each, model=config.models[each.replica.model]) for each in kept]
        replicas = [*(each.replica for each in kept), *added]
        for replica in added:
            stand_in = stand_in_for(Problem(config, cluster, shapes), replica) if self.deployment.rehearsed else None
            sources = self.deployment.sources[replica.model]
            assignments.append(assign(replica, config, cluster, sources, replicas, stand_in))
        lengths = {**self.lengths, **{replica.model: replica.max_model_len for replica in replicas}}
        return replace(self, assignments={each.id: each for each in assignments}, lengths=lengths)

    def as_planned(self, on_demand: Sequence[Replica], findings: Sequence[Finding]) -> Self:
        """With what a whole plan adds to its replicas."""
        lengths = {**{replica.model: replica.max_model_len for replica in on_demand}, **self.lengths}
        # Which replicas are missing changes with time, so status says that as it stands.
        remarks = (
            each for each in findings if each.severity is Severity.WARNING and each.code is not Code.MODEL_LEFT_OUT
        )
        left_out = frozenset(self.deployment.config.placed_models.keys() - lengths.keys())
        return replace(self, lengths=lengths, remarks=tuple(remarks), left_out=left_out)

    def graded(self, why_unplaced: Finding) -> Finding:
        """Only a missing `min` replica is a failure."""
        name = str(why_unplaced.model)
        placed = sum(each.replica.model == name for each in self.assignments.values())
        if placed >= self.deployment.config.models[name].replicas.min:
            return replace(why_unplaced, severity=Severity.NOTE)
        return replace(why_unplaced, severity=Severity.WARNING if name in self.left_out else Severity.ERROR)
