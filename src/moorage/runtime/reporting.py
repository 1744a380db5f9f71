"""The controller's state as others see it: the status, and each model's route."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice

from moorage.runtime.decisions.instance import Instance, Phase
from moorage.runtime.routes import Route
from moorage.runtime.run import Run
from moorage.spec.config import Config
from moorage.spec.findings import Finding, Fix, Severity
from moorage.spec.status import ModelStatus, ReplicaStatus, State

HOPE_SECONDS = 30
"""How long requests wait for a model that has lost its place, in case its node comes straight back."""

_STATES = {
    Phase.DOWNLOADING: State.DOWNLOADING,
    Phase.WAITING: State.PENDING,
    Phase.STARTING: State.STARTING,
    Phase.READY: State.READY,
    Phase.DRAINING: State.DRAINING,
    Phase.STOPPING: State.RESTARTING,
    Phase.RESTING: State.RESTARTING,
    Phase.FAILED: State.FAILED,
}


def replica_status(instance: Instance, run: Run | None, *, wanted: bool) -> ReplicaStatus:
    replica, state = instance.assignment.replica, _STATES[instance.phase]
    if state is State.RESTARTING and not wanted:
        state = State.DRAINING
    pids, measured = (tuple(run.pids), run.endpoint.metrics.cache_tokens) if run else ((), None)
    return ReplicaStatus(
        replica.model, replica.index, state, instance.reason, replica, instance.restarts, pids, measured
    )


def pending(model: str, missing: int, placed: Iterable[int], why: str) -> list[ReplicaStatus]:
    used = set(placed)
    free = (index for index in count() if index not in used)
    return [ReplicaStatus(model, index, State.PENDING, why, None) for index in islice(free, max(missing, 0))]


def model_status(route: Route, wanted: int) -> ModelStatus:
    return ModelStatus(route.name, 1 if route.model.url else wanted, len(route.endpoints), route.ongoing, route.queued)


def failures(instances: Iterable[Instance], config: Config) -> Iterator[Finding]:
    for instance in instances:
        if instance.phase is Phase.FAILED:
            yield failure_of(instance, config)


def failure_of(instance: Instance, config: Config) -> Finding:
    replica, cause = instance.assignment.replica, instance.last_fault
    if cause is None:
        raise ValueError(f"{replica.name} has had no fault")
    what = "keeps crashing" if instance.has_served and not instance.failed_starts else "does not start"
    message = f"{replica.name} {what}: {cause.summary}" + (f"\n{cause.quote}" if cause.quote else "")
    fixes = (Fix(cause.advice),) if cause.advice else ()
    return Finding(cause.code, Severity.ERROR, message, replica.model, config.locate("models", replica.model), fixes)


def update_route(
    route: Route,
    instances: Sequence[Instance],
    runs: Mapping[str, Run],
    *,
    down_for: float | None,
    unplaced: bool,
) -> bool:
    """`instances` are the model's own, and `down_for` is None if it never served. Returns whether the route changed."""
    endpoints = [runs[each.assignment.id].endpoint for each in instances if each.phase is Phase.READY]
    coming = [each for each in instances if each.phase not in (Phase.FAILED, Phase.DRAINING)]
    on_demand, has_served = not route.model.replicas.min, down_for is not None
    before = route.endpoints, route.worth_waiting
    route.endpoints = endpoints
    if instances and all(each.phase is Phase.FAILED for each in instances):
        # The cause may name paths and hosts, so it is for `status` and not for clients.
        route.worth_waiting, route.why_unavailable = False, "its engine keeps failing; `moorage status` says why"
    elif coming:
        route.worth_waiting = on_demand or has_served
        route.why_unavailable = "it is restarting" if has_served and not on_demand else "it is loading"
    else:
        route.worth_waiting = on_demand or (down_for is not None and down_for < HOPE_SECONDS)
        route.why_unavailable = "there is no room to start it" if unplaced else "it is being placed"
    return before != (route.endpoints, route.worth_waiting)
