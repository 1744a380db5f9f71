"""Planning around replicas that already run.

To the planner they are memory in use, like any other process on a card. So this is the same search,
the same proof and the same verifier, on a smaller problem.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from moorage.planning.planner import make_plan
from moorage.planning.problem import Problem
from moorage.planning.room import Device, empty_room
from moorage.sizing.memory import host_bytes
from moorage.sizing.profiles import Profile, profile_for
from moorage.sizing.settings import Settings, settings_for
from moorage.spec.cluster import Cluster
from moorage.spec.config import Replicas
from moorage.spec.findings import Code, Finding, Severity
from moorage.spec.plan import Replica

T = TypeVar("T")

_CHOSEN = ("runner", "dtype", "tensor_parallel_size", "pipeline_parallel_size", "layers_per_stage", "max_model_len")


@dataclass(frozen=True)
class Additions:
    replicas: tuple[Replica, ...]
    findings: tuple[Finding, ...]
    """Why the rest have no place."""
    complete: bool


def place_beside(
    problem: Problem, staying: Sequence[Replica], more: Mapping[str, int], lengths: Mapping[str, int]
) -> Additions:
    """Place as many of `more` as fit, by priority. A model in `lengths` keeps that `max_model_len`."""
    models, wanted = problem.config.models, sum(more.values())
    have = Counter(replica.model for replica in staying)
    cluster = with_taken(problem, problem.cluster, staying)

    def attempt(ranges: Mapping[str, tuple[int, int]], spare: str) -> Additions:
        entries = {}
        for name, (least, most) in ranges.items():
            length = models[name].max_model_len or lengths.get(name)
            entries[name] = models[name].model_copy(
                update={"replicas": Replicas(min=least, max=most), "max_model_len": length}
            )
        config = problem.config.model_copy(update={"models": entries, "spare": spare, "survive": None})
        plan = make_plan(Problem(config, cluster, problem.shapes), allow_partial=True)
        refusals = (
            each for each in plan.findings if each.severity is Severity.ERROR or each.code is Code.MODEL_LEFT_OUT
        )
        return Additions(_numbered(plan.replicas, staying), tuple(refusals), len(plan.replicas) == wanted)

    if not wanted:
        return Additions((), (), complete=True)
    if problem.config.spare == "cache" and not problem.config.survive:
        # Caches may grow only if the replicas that can still come are in the picture.
        room_for = {name: model.replicas.ceiling - have[name] for name, model in problem.config.placed_models.items()}
        ranges = {name: (more.get(name, 0), most) for name, most in room_for.items() if most > 0}
        if (generous := attempt(ranges, "cache")).complete:
            return generous
    return attempt({name: (number, number) for name, number in more.items() if number}, "keep")


def fewest(candidates: Sequence[T], suffice: Callable[[Sequence[T]], bool]) -> list[T] | None:
    """A set that suffices and from which none can be dropped, taking earlier candidates before later ones."""
    if not suffice(candidates):
        return None
    chosen = list(candidates)
    for candidate in reversed(candidates):
        without = [each for each in chosen if each is not candidate]
        if suffice(without):
            chosen = without
    return chosen


def still_placed(problem: Problem, replicas: Iterable[Replica]) -> list[Replica]:
    """Those whose devices may still be used and still hold them, the earlier ones first."""
    free, kept = dict(empty_room(problem.config, problem.cluster).free), []
    for replica in replicas:
        takes = _takes(problem, replica)
        if all(free.get(device, -1) >= size for device, size in takes.items()):
            free.update({device: free[device] - size for device, size in takes.items()})
            kept.append(replica)
    return kept


def as_run(problem: Problem, replica: Replica) -> tuple[Profile, Settings]:
    """What the memory model needs to size a replica that has been planned."""
    profile = profile_for("vllm" if replica.engine == "vllm" else "builtin", replica.engine_version)
    usual = settings_for(problem.config.models[replica.model], problem.shapes[replica.model], profile, None)
    return profile, replace(usual, **{key: getattr(replica, key) for key in _CHOSEN})


def _takes(problem: Problem, replica: Replica) -> Counter[Device]:
    takes: Counter[Device] = Counter()
    for rank in replica.ranks:
        takes[Device(rank.node, rank.gpu)] += rank.budget_bytes + rank.context_bytes
        if rank.gpu is not None:
            takes[Device(rank.node)] += host_bytes(*as_run(problem, replica))
    return takes


def with_taken(problem: Problem, cluster: Cluster, staying: Iterable[Replica]) -> Cluster:
    """`cluster` with these replicas of `problem` counted as memory in use."""
    taken: Counter[Device] = Counter()
    for replica in staying:
        taken.update(_takes(problem, replica))
    nodes = []
    for node in cluster.nodes:
        gpus = tuple(replace(gpu, used_bytes=gpu.used_bytes + taken[Device(node.name, gpu.index)]) for gpu in node.gpus)
        ram = None if node.memory_bytes is None else max(node.memory_bytes - taken[Device(node.name)], 0)
        nodes.append(replace(node, gpus=gpus, memory_bytes=ram))
    return Cluster(tuple(nodes))


def _numbered(added: Iterable[Replica], staying: Iterable[Replica]) -> tuple[Replica, ...]:
    """Each takes the lowest index that its model has free."""
    used = {(replica.model, replica.index) for replica in staying}
    numbered = []
    for replica in added:
        index = next(index for index in count() if (replica.model, index) not in used)
        used.add((replica.model, index))
        numbered.append(replace(replica, index=index))
    return tuple(numbered)
