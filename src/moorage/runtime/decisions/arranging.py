"""Which replicas should be where, given those that run and the counts that are wanted. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from moorage.planning.problem import Problem
from moorage.planning.replanning import place_beside, still_placed, why_no_place, with_drained, with_fewest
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
    newcomers: frozenset[str] = frozenset()
    """The nodes that have joined or returned since the last arrangement."""


@dataclass(frozen=True)
class Arrangement:
    replicas: tuple[Replica, ...]
    evicted: tuple[Replica, ...] = ()
    findings: tuple[Finding, ...] = ()
    """Why the rest have no place."""


def arrange(problem: Problem, demand: Demand) -> Arrangement:
    """What can stay, stays. Then come the missing `min` replicas, then the claims, and last the crowded."""
    draft = _Draft(problem, demand)
    draft.restore_minimums()
    for claim in demand.claims:
        draft.add_or_say_why(claim.model, demand.counts[claim.model], claim.may_evict)
    if demand.newcomers and problem.config.placement == "spread":
        draft.spread_onto(demand.newcomers)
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


def _is_crowded(replica: Replica, others: Sequence[Replica]) -> bool:
    """Whether it shares a card with any replica, or a node with every other replica of its model."""
    cards = {(rank.node, rank.gpu) for rank in replica.ranks if rank.gpu is not None}
    nodes = {rank.node for rank in replica.ranks}
    beside = [any(rank.node in nodes for rank in each.ranks) for each in others if each.model == replica.model]
    return (bool(beside) and all(beside)) or any(
        (rank.node, rank.gpu) in cards for each in others for rank in each.ranks
    )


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
        if not missing or self.add(missing, surplus):
            return
        for priority in sorted({self._models[name].priority for name in missing}, reverse=True):
            for name in [name for name in missing if self._models[name].priority == priority and not self.count(name)]:
                lesser = [each for each in self.replicas if self._priority(each) < priority and each not in surplus]
                lesser.sort(key=lambda replica: (-replica.index, self._priority(replica)))
                self.add({name: 1}, [*surplus, *lesser])
        for name in sorted(self._missing(), key=lambda name: -self._models[name].priority):
            self.add_or_say_why(name, self._models[name].replicas.min, surplus)

    def spread_onto(self, nodes: Set[str]) -> None:
        """A replica that had to crowd in with others moves to empty cards there, if it needs no more of them."""
        elsewhere = [node.name for node in self._problem.cluster.nodes if node.name not in nodes]
        only_there = replace(self._problem, config=with_drained(self._problem.config, elsewhere))
        for replica in reversed(self._demand.placed):
            others = [each for each in self.replicas if each != replica]
            if replica in self.replicas and _is_crowded(replica, others):
                [moved] = place_beside(only_there, self.replicas, {replica.model: 1}, self._demand.lengths) or [None]
                if moved and len(moved.ranks) <= len(replica.ranks) and not _is_crowded(moved, others):
                    self.replicas = [*others, replace(moved, index=replica.index)]

    def add(self, more: Mapping[str, int], may_evict: Sequence[Replica]) -> bool:
        """All of `more`, at the cost of the fewest evictions; or nothing."""

        def beside_all_but(gone: Sequence[Replica]) -> tuple[Replica, ...] | None:
            staying = [replica for replica in self.replicas if replica not in gone]
            return place_beside(self._problem, staying, more, self._demand.lengths)

        found = with_fewest([replica for replica in may_evict if replica in self.replicas], beside_all_but)
        if found:
            leaving, added = found
            self.evicted += leaving
            self.replicas = [*(replica for replica in self.replicas if replica not in leaving), *added]
        return found is not None

    def add_or_say_why(self, name: str, up_to: int, may_evict: Sequence[Replica]) -> None:
        while self.count(name) < up_to:
            if not self.add({name: 1}, may_evict):
                self.findings.append(why_no_place(self._problem, self.replicas, name, self._demand.lengths))
                return

    def _missing(self) -> dict[str, int]:
        short = {name: self._models[name].replicas.min - self.count(name) for name in self._demand.counts}
        return {name: number for name, number in short.items() if number > 0}

    def _priority(self, replica: Replica) -> int:
        return self._models[replica.model].priority
