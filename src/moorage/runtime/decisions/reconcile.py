"""Every decision about running replicas, as one pure function of what is wanted and what is seen."""

from collections.abc import Mapping
from dataclasses import dataclass

from moorage.engines.causes import Cause
from moorage.planning.room import Device
from moorage.runtime.assignment import Assignment
from moorage.runtime.decisions.instance import HOLDS_MEMORY, Instance, Move, Phase, after
from moorage.spec.findings import Code
from moorage.spec.units import format_duration

MAX_FAILED_STARTS = 3
MAX_CRASHES = 10
FIRST_REST_SECONDS = 0.5
LONGEST_REST_SECONDS = 30
RETRY_FAILED_AFTER_SECONDS = 600


@dataclass(frozen=True)
class Seen:
    instances: Mapping[str, Instance]
    capacity: Mapping[Device, int]
    """The bytes that our processes may take on each device. One that is not listed has no known limit."""
    now: float


def reconcile(wanted: Mapping[str, Assignment], seen: Seen) -> list[Move]:
    """Each move is decided in the light of those before it, so two never count on the same room."""
    instances = dict(seen.instances)
    moves = [Move(id_, Phase.DOWNLOADING) for id_ in wanted if id_ not in instances]
    for instance in sorted(seen.instances.values(), key=_most_urgent_first):
        id_ = instance.assignment.id
        now = Seen(instances, seen.capacity, seen.now)
        move = _keep_up(instance, now) if id_ in wanted else _retire(instance, wanted, now)
        if move and (move.to, move.reason) != (instance.phase, instance.reason):
            moves.append(move)
            instances[id_] = after(instance, move, seen.now)
    return moves


def _most_urgent_first(instance: Instance) -> tuple[int, int, float, str]:
    """Every model gets its first replica before any gets a second."""
    assignment = instance.assignment
    return -assignment.model.priority, assignment.replica.index, instance.since, assignment.id


def _keep_up(instance: Instance, seen: Seen) -> Move | None:
    id_, elapsed = instance.assignment.id, seen.now - instance.since
    fault = instance.fault or _overdue(instance, elapsed)
    match instance.phase:
        case Phase.DOWNLOADING if fault:
            keeps_failing = instance.failed_starts + 1 >= MAX_FAILED_STARTS
            return Move(id_, Phase.FAILED if keeps_failing else Phase.RESTING, fault.summary, fault)
        case Phase.STARTING | Phase.READY | Phase.DRAINING if fault:
            return Move(id_, Phase.STOPPING, fault.summary, fault)
        case Phase.DOWNLOADING if instance.done:
            return Move(id_, Phase.WAITING)
        case Phase.WAITING:
            obstacle = _why_no_room(instance, seen) or _why_not_its_turn(instance, seen)
            return Move(id_, Phase.WAITING, obstacle) if obstacle else Move(id_, Phase.STARTING, "loading")
        case Phase.STARTING if instance.done:
            return Move(id_, Phase.READY)
        case Phase.DRAINING:
            return Move(id_, Phase.READY)  # It is wanted again.
        case Phase.STOPPING if instance.done:
            keeps_failing = instance.failed_starts >= MAX_FAILED_STARTS or instance.crashes >= MAX_CRASHES
            return Move(id_, Phase.FAILED if keeps_failing else Phase.RESTING, instance.reason)
        case Phase.RESTING | Phase.FAILED if elapsed >= _rest_for(instance):
            return Move(id_, Phase.DOWNLOADING)
    return None


def _overdue(instance: Instance, elapsed: float) -> Cause | None:
    timeouts = instance.assignment.model.timeouts
    deadlines = {Phase.DOWNLOADING: ("download", timeouts.download), Phase.STARTING: ("start", timeouts.start)}
    name, limit = deadlines.get(instance.phase, ("", float("inf")))
    if instance.done or elapsed < limit:
        return None
    summary = f"its {name} did not finish within {format_duration(limit)}"
    return Cause(Code.REPLICA_FAILED, summary, f"raise timeouts.{name}, if it was only slow")


def _rest_for(instance: Instance) -> float:
    if instance.phase is Phase.FAILED:
        return RETRY_FAILED_AFTER_SECONDS
    return float(min(FIRST_REST_SECONDS * 2 ** (instance.failed_starts + instance.crashes - 1), LONGEST_REST_SECONDS))


def _retire(instance: Instance, wanted: Mapping[str, Assignment], seen: Seen) -> Move | None:
    id_ = instance.assignment.id
    if instance.phase not in HOLDS_MEMORY or (instance.phase is Phase.STOPPING and instance.done):
        return Move(id_, Phase.GONE)
    if instance.phase is Phase.STOPPING:
        return None
    if instance.fault or instance.phase is Phase.STARTING:
        return Move(id_, Phase.STOPPING, instance.fault.summary if instance.fault else "no longer wanted")
    if instance.phase is Phase.READY:
        return None if _still_needed(instance, wanted, seen) else Move(id_, Phase.DRAINING, "no longer wanted")
    if instance.ongoing and seen.now - instance.since < instance.assignment.model.timeouts.drain:
        return Move(id_, Phase.DRAINING, f"requests still open: {instance.ongoing}")
    starting = _why_not_its_turn(instance, seen, behind=(Phase.STARTING,))
    return Move(id_, Phase.DRAINING, starting) if starting else Move(id_, Phase.STOPPING, "no longer wanted")


def _still_needed(old: Instance, wanted: Mapping[str, Assignment], seen: Seen) -> bool:
    """An old replica serves until a new one is ready in its place, unless it is in the way of one."""
    model = old.assignment.replica.model
    siblings = [each for each in seen.instances.values() if each.assignment.replica.model == model]
    wanted_count = sum(assignment.replica.model == model for assignment in wanted.values())
    if sum(each.phase is Phase.READY for each in siblings) > wanted_count:
        return False
    # Making way goes one replica of a model at a time, so that the others keep serving.
    if any(each.phase in (Phase.DRAINING, Phase.STOPPING, Phase.STARTING) for each in siblings):
        return True
    waiting = (each for each in seen.instances.values() if each.phase is Phase.WAITING and each.assignment.id in wanted)
    return not any(_short_of_room(each, seen) & old.assignment.demand.keys() for each in waiting)


def _short_of_room(instance: Instance, seen: Seen) -> set[Device]:
    """The devices on which it cannot start yet."""
    total = dict(instance.assignment.demand)
    for other in seen.instances.values():
        if other.phase in HOLDS_MEMORY:
            for device in total.keys() & other.assignment.demand.keys():
                total[device] += other.assignment.demand[device]
    return {device for device, size in total.items() if size > seen.capacity.get(device, size)}


def _why_no_room(instance: Instance, seen: Seen) -> str | None:
    for node, gpu in sorted(_short_of_room(instance, seen), key=str):
        return f"waiting for room {'in the RAM' if gpu is None else f'on card {gpu}'} of {node}"
    return None


def _why_not_its_turn(
    instance: Instance, seen: Seen, behind: tuple[Phase, ...] = (Phase.STARTING, Phase.STOPPING)
) -> str | None:
    """vLLM sizes its cache by watching a card's free memory, so nothing else may change it meanwhile."""
    for other in seen.instances.values():
        if other.phase in behind and other.assignment.cards & instance.assignment.cards:
            verb = "start" if other.phase is Phase.STARTING else "stop"
            return f"waiting for {other.assignment.replica.name} to {verb} on the same card"
    return None
