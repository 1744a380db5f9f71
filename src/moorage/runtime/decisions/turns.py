"""Who gets the room when more models are wanted than fit. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from moorage.planning.problem import Problem
from moorage.runtime.decisions.arranging import Claim, above_min
from moorage.runtime.decisions.instance import Instance, Phase
from moorage.runtime.decisions.scaling import Load, Scale
from moorage.spec.plan import Replica

IDLE_AFTER_SECONDS = 1
SHORTEST_TURN_SECONDS = 10


@dataclass(frozen=True)
class Tenancy:
    replica: Replica
    ready_since: float | None
    """None while it is on its way up."""
    start_seconds: float = 0
    failed: bool = False

    @classmethod
    def of(cls, instance: Instance) -> Self:
        ready_since = instance.since if instance.phase is Phase.READY else None
        return cls(instance.assignment.replica, ready_since, instance.start_seconds, instance.phase is Phase.FAILED)


def claims_of(
    problem: Problem, tenancies: Sequence[Tenancy], scales: Mapping[str, Scale], loads: Mapping[str, Load], now: float
) -> tuple[Claim, ...]:
    """Models with no replica come first, the longest waiting ahead; then those that want one more."""
    models = problem.config.models
    have = Counter(tenancy.replica.model for tenancy in tenancies)
    wanting = [name for name, scale in scales.items() if scale.count > max(have[name], models[name].replicas.min)]
    if not wanting:
        return ()
    surplus = above_min(problem, [tenancy.replica for tenancy in tenancies])
    spare = [tenancy for tenancy in tenancies if tenancy.replica in surplus]
    spare.sort(
        key=lambda each: (models[each.replica.model].priority, loads[each.replica.model].last_used, -each.replica.index)
    )
    idle = [each for each in spare if each.failed or _is_idle(each, loads[each.replica.model], now)]
    served = [each for each in spare if each not in idle and _has_had_its_turn(each, now)]
    served.sort(key=lambda each: (have[each.replica.model] == 1, models[each.replica.model].priority, each.ready_since))

    def claim(name: str) -> Claim:
        model, waited = models[name], now - (scales[name].waiting_since or now)
        # A more important model is left alone until the waiting requests are half way to their deadline.
        pressing = waited >= model.timeouts.queue / 2
        busy = [each for each in served if pressing or models[each.replica.model].priority <= model.priority]
        victims = idle if have[name] else [*idle, *busy]
        return Claim(name, tuple(each.replica for each in victims if each.replica.model != name))

    wanting.sort(key=lambda name: (have[name] > 0, scales[name].waiting_since or now, -models[name].priority, name))
    return tuple(map(claim, wanting))


def _is_idle(tenancy: Tenancy, load: Load, now: float) -> bool:
    quiet = not load.ongoing and not load.queued and now - load.last_used >= IDLE_AFTER_SECONDS
    return quiet and tenancy.ready_since is not None


def _has_had_its_turn(tenancy: Tenancy, now: float) -> bool:
    """A turn lasts as long as the start did, so that at most half the time goes to loading."""
    turn = max(tenancy.start_seconds, SHORTEST_TURN_SECONDS)
    return tenancy.ready_since is not None and now - tenancy.ready_since >= turn
