"""From the running config to a new one: what differs, and the least disruptive way there. Pure."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from moorage.engines.releases import too_old
from moorage.planning.planner import make_plan
from moorage.planning.problem import Problem
from moorage.planning.replanning import loss_not_survived, place_beside, still_placed, with_fewest, with_taken
from moorage.runtime.assignment import Assignment
from moorage.runtime.decisions.arranging import above_min
from moorage.spec.change import Change, ChangeKind
from moorage.spec.config import Config, ModelConfig
from moorage.spec.findings import Code, Finding, Fix, Severity, Verdict
from moorage.spec.plan import Replica
from moorage.spec.schema import Section

_NEED_NO_RESTART = {"aliases", "defaults", "max_ongoing_requests", "resume_streams", "priority", "timeouts", "replicas"}


@dataclass(frozen=True)
class Rollout:
    findings: tuple[Finding, ...]
    """An error among them is a refusal."""
    kept: tuple[Assignment, ...] = ()
    added: tuple[Replica, ...] = ()
    restarts: tuple[Replica, ...] = ()
    on_demand: tuple[Replica, ...] = ()


def runs_the_same(old: ModelConfig | None, new: ModelConfig) -> bool:
    """Whether an engine that was started for `old` also does for `new`."""
    return old is not None and set(_differing_keys(old, new)) <= _NEED_NO_RESTART


def changes_between(old: Config, new: Config) -> Iterator[Change]:
    if keys := tuple(key for key in _differing_keys(old, new) if key != "models"):
        yield Change(None, ChangeKind.UPDATED, keys)
    for name in sorted(old.models.keys() | new.models.keys()):
        before, after = old.models.get(name), new.models.get(name)
        if before is None or after is None:
            yield Change(name, ChangeKind.REMOVED if before else ChangeKind.ADDED)
        elif keys := _differing_keys(before, after):
            in_place = runs_the_same(before, after) or (before.url and after.url)
            yield Change(name, ChangeKind.UPDATED if in_place else ChangeKind.REPLACED, keys)


def _differing_keys(old: Section, new: Section) -> tuple[str, ...]:
    before, after = old.model_dump(), new.model_dump()
    return tuple(key for key in before if before[key] != after[key])


def roll_out(old: Problem, new: Problem, running: Sequence[Assignment], lengths: Mapping[str, int]) -> Rollout:
    """Best is room for the new replicas beside all that serve; next, in their forerunners' place; last, in others'."""
    models = new.config.placed_models
    unchanged = {name for name, model in models.items() if runs_the_same(old.config.models.get(name), model)}
    plan, needed = make_plan(new, must_survive=False), _needed(old, new, running, unchanged)
    refused = plan.verdict is Verdict.FAILS
    if refused and needed == new.counts:
        return Rollout(plan.findings)

    valid = [each for each in running if _still_valid(each, new.config)]
    kept = _within_counts(new, still_placed(new, [each.replica for each in valid]))
    replicas = [each.replica for each in running]
    # Whatever is removed, or above its `min`, just drains. The rest serves until its successor is ready.
    free_to_go = [*kept, *above_min(old, replicas)]
    outgoing = [replica for replica in replicas if replica.model in models and replica not in free_to_go]
    by_priority = sorted(kept, key=lambda replica: models[replica.model].priority)
    surplus = [replica for replica in by_priority if replica in above_min(new, kept)]
    others = [replica for replica in by_priority if replica not in surplus]

    def beside_all_but(gone: Sequence[Replica]) -> tuple[Replica, ...] | None:
        staying = [replica for replica in kept if replica not in gone]
        serving = Counter(replica.model for replica in staying)
        cluster = with_taken(old, new.cluster, [replica for replica in outgoing if replica not in gone])
        fixed = {name: lengths[name] for name in serving}
        return place_beside(replace(new, cluster=cluster), staying, Counter(needed) - serving, fixed)

    found = with_fewest([*surplus, *outgoing, *others], beside_all_but)
    if found is None and refused:
        return Rollout(plan.findings)
    gone, added = found or ([*kept, *outgoing], plan.replicas)
    if refusals := too_old(new.config, (*added, *plan.on_demand)):
        return Rollout(tuple(refusals))
    findings = [] if refused else list(plan.findings)
    if not any(finding.code is Code.CANNOT_SURVIVE_LOSS for finding in findings):
        findings += _survival(new, [*(replica for replica in others if replica not in gone), *added])
    return Rollout(
        findings=tuple(findings),
        kept=tuple(each for each in valid if each.replica in kept and each.replica not in gone),
        added=added,
        restarts=tuple(replica for replica in gone if replica not in surplus),
        on_demand=plan.on_demand,
    )


def _survival(problem: Problem, replicas: Sequence[Replica]) -> Iterator[Finding]:
    """A fresh plan may survive where these replicas, most of them placed and sized earlier, do not."""
    if lost := loss_not_survived(problem, replicas):
        what = lost.node if lost.gpu is None else f"card {lost.gpu} of {lost.node}"
        message = f"as the replicas now lie, there is no room to make up for the loss of {what}"
        fixes = (Fix("restart the server, which plans them all together"),)
        yield Finding(
            Code.CANNOT_SURVIVE_LOSS, Severity.WARNING, message, None, problem.config.locate("survive"), fixes
        )


def _needed(old: Problem, new: Problem, running: Sequence[Assignment], unchanged: set[str]) -> dict[str, int]:
    """Each model's `min`, except that a replica which has no place today does not block a change to something else."""
    placed = Counter(each.replica.model for each in running)
    return {
        name: min(count, placed[name]) if name in unchanged and old.counts[name] == count else count
        for name, count in new.counts.items()
    }


def _still_valid(assignment: Assignment, config: Config) -> bool:
    model = config.models.get(assignment.replica.model)
    return (
        model is not None
        and runs_the_same(assignment.model, model)
        and (assignment.replica.engine != "vllm" or assignment.vllm_program == config.engines.vllm.command)
        and all(part.env == config.node_env(part.node) for part in assignment.parts)
    )


def _within_counts(problem: Problem, replicas: Sequence[Replica]) -> list[Replica]:
    seen: Counter[str] = Counter()
    kept = []
    for replica in sorted(replicas, key=lambda replica: replica.index):
        seen[replica.model] += 1
        if seen[replica.model] <= problem.config.models[replica.model].replicas.ceiling:
            kept.append(replica)
    return kept
