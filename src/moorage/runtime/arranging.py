"""Which replicas should be where, given those that run and the counts that are wanted. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moorage.planning.problem import Problem
from moorage.planning.replanning import Additions, fewest, place_beside, still_placed
from moorage.spec.findings import Finding
from moorage.spec.plan import Replica


@dataclass(frozen=True)
class Claim:
    """A model that wants a replica above its `min`."""

    model: str
    may_evict: tuple[Replica, ...]
    """In the order they should go."""


@dataclass(frozen=True)
class Demand:
    """All that an arrangement depends on besides the problem, so an equal demand needs no new one."""

    placed: tuple[Replica, ...]
    counts: Mapping[str, int]
    lengths: Mapping[str, int]
    claims: tuple[Claim, ...] = ()
    """In the order they are served."""


@dataclass(frozen=True)
class Arrangement:
    replicas: tuple[Replica, ...]
    evicted: tuple[Replica, ...] = ()
    findings: tuple[Finding, ...] = ()
    """Why the rest have no place."""


def arrange(problem: Problem, demand: Demand) -> Arrangement:
    """What can stay, stays. Then come the missing `min` replicas, and then the claims."""
    draft = _Draft(problem, demand)
    draft.restore_minimums()
    for claim in demand.claims:
        while draft.count(claim.model) < demand.counts[claim.model]:
            if not draft.add({claim.model: 1}, claim.may_evict):
                break
    return Arrangement(tuple(draft.replicas), tuple(draft.evicted), tuple(draft.findings))


def above_min(problem: Problem, replicas: Sequence[Replica]) -> list[Replica]:
    """The replicas that no `min` calls for: the highest indexes of each model."""
    seen: Counter[str] = Counter()
    surplus = []
    for replica in sorted(replicas, key=lambda replica: replica.index):
        seen[replica.model] += 1
        if seen[replica.model] > problem.config.models[replica.model].replicas.min:
            surplus.append(replica)
    return surplus


class _Draft:
    def __init__(self, problem: Problem, demand: Demand) -> None:
        self._problem, self._demand, self._models = problem, demand, problem.config.models
        self.replicas: list[Replica] = []
        self.evicted: list[Replica] = []
        self.findings: list[Finding] = []
        for replica in still_placed(
            problem, sorted(demand.placed, key=lambda each: (-self._priority(each), each.index))
        ):
            if self.count(replica.model) < demand.counts[replica.model]:
                self.replicas.append(replica)

    def count(self, model: str) -> int:
        return sum(replica.model == model for replica in self.replicas)

    def restore_minimums(self) -> None:
        """Replicas above a `min` make room. Those within one do so only for a more important model that has none."""
        missing = self._missing()
        surplus = sorted(above_min(self._problem, self.replicas), key=self._priority)
        if not missing or self.add(missing, surplus, or_say_why=False):
            return
        for priority in sorted({self._models[name].priority for name in missing}, reverse=True):
            for name in [name for name in missing if self._models[name].priority == priority and not self.count(name)]:
                lesser = [each for each in self.replicas if self._priority(each) < priority and each not in surplus]
                lesser.sort(key=lambda replica: (-replica.index, self._priority(replica)))
                self.add({name: 1}, [*surplus, *lesser], or_say_why=False)
        for name in sorted(self._missing(), key=lambda name: -self._models[name].priority):
            while name in self._missing() and self.add({name: 1}, surplus):
                pass

    def add(self, more: Mapping[str, int], may_evict: Sequence[Replica], *, or_say_why: bool = True) -> bool:
        """All of `more`, at the cost of the fewest evictions; or nothing."""
        additions = self._beside([], more)
        candidates = [replica for replica in may_evict if replica in self.replicas]
        if not additions.complete:
            leaving = fewest(candidates, lambda gone: bool(gone) and self._beside(gone, more).complete)
            if leaving is None:
                self.findings += additions.findings if or_say_why else ()
                return False
            additions = self._beside(leaving, more)
            self.evicted += leaving
            self.replicas = [replica for replica in self.replicas if replica not in leaving]
        self.replicas += additions.replicas
        return True

    def _beside(self, gone: Sequence[Replica], more: Mapping[str, int]) -> Additions:
        staying = [replica for replica in self.replicas if replica not in gone]
        lengths = {**self._demand.lengths, **{replica.model: replica.max_model_len for replica in staying}}
        return place_beside(self._problem, staying, more, lengths)

    def _missing(self) -> dict[str, int]:
        short = {name: self._models[name].replicas.min - self.count(name) for name in self._demand.counts}
        return {name: number for name, number in short.items() if number > 0}

    def _priority(self, replica: Replica) -> int:
        return self._models[replica.model].priority
