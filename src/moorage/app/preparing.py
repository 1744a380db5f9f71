"""Looks up all that a config refers to, so that what can be known to fail does so before any download."""

from dataclasses import replace

from moorage.app.planning import read_shapes
from moorage.engines.releases import too_old
from moorage.planning.planner import make_plan
from moorage.planning.problem import Problem
from moorage.runtime.decisions.rollout import runs_the_same
from moorage.runtime.hardware import usable_ram
from moorage.runtime.host import Host
from moorage.runtime.intent import Deployment
from moorage.runtime.pinning import pin_sources
from moorage.runtime.rehearsal import check_ram
from moorage.spec.config import Config
from moorage.spec.findings import CannotRunError, InputError, Verdict, verdict_of
from moorage.spec.plan import Plan


def prepare(config: Config, running: Deployment | None = None) -> Deployment:
    """A model that runs unchanged keeps its commit, even if its branch on the hub has moved on."""
    shapes, sources, fresh = {}, {}, {}
    for name, model in config.placed_models.items():
        if running and runs_the_same(running.config.models.get(name), model):
            shapes[name], sources[name] = running.shapes[name], running.sources[name]
        else:
            fresh[name] = model
    shapes |= read_shapes(config.model_copy(update={"models": fresh}))
    problems = []
    for name, model in fresh.items():
        try:
            sources[name] = pin_sources(model, shapes[name].revision)
        except InputError as unreadable:
            where = config.locate("models", name)
            problems += [replace(finding, model=name, location=where) for finding in unreadable.findings]
    if problems:
        raise InputError(*problems)
    return Deployment(config, shapes, sources, rehearsed=bool(running and running.rehearsed))


def first_plan(deployment: Deployment, host: Host, *, allow_partial: bool) -> Plan:
    """A plan that can be launched on the host as it is now, or else `CannotRunError`."""
    config = deployment.config
    problem = Problem(config, host.survey(config), deployment.shapes)
    # `survive` only warns here: a cluster that has already lost a node must still start.
    plan = make_plan(problem, allow_partial=allow_partial, must_survive=False)
    findings = (*plan.findings, *too_old(config, (*plan.replicas, *plan.on_demand)), *host.findings)
    if verdict_of(findings) is Verdict.FAILS:
        raise CannotRunError(*findings)
    if deployment.rehearsed:
        check_ram(problem, plan.replicas, usable_ram())
    return replace(plan, findings=findings)
