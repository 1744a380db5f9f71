"""Planning: reads the models and the hardware, and hands them to the planner."""

from dataclasses import replace

from moorage.agent.diagnosis import driver_findings, unusable_gpu_findings
from moorage.engines.installations import found_or_newest
from moorage.engines.protocol import Engine
from moorage.engines.registry import DEFAULT_ENGINE, ENGINES, ask_engines, detect_engines
from moorage.planning.launching import launch_errors
from moorage.planning.planner import make_plan
from moorage.planning.problem import Problem
from moorage.sizing.hub import read_shapes
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import Code
from moorage.spec.installation import Installation
from moorage.spec.plan import Plan


def plan(
    config: Config, cluster: Cluster | None = None, *, allow_partial: bool = False, engine_version: str | None = None
) -> Plan:
    """Place every model of `config` on `cluster`, or on this machine when there is none.

    A refusal is a plan whose verdict is `fails`; input that cannot be read raises `InputError`.
    `allow_partial` keeps what fits, by priority. `engine_version` is the vLLM release to size for.
    """
    if engine_version is not None:
        engine_version = DEFAULT_ENGINE.at(Installation(engine_version)).version
    shapes = read_shapes(config)
    if cluster is None:
        from moorage.agent.hardware import detect_cluster

        cluster = detect_cluster(config)
    problem = Problem(config, _with_engines(config, cluster, engine_version), shapes)
    if problem.awaits_answers:
        problem = replace(problem, cluster=_with_engines(config, _with_answers(config, cluster), engine_version))
    planned = make_plan(problem, allow_partial=allow_partial)
    # A release that is too old to be started is still sized. An installation that lacks one of our flags is refused.
    refusals = launch_errors(config, (*planned.replicas, *planned.on_demand), problem.cluster.nodes)
    lacking = [each for each in refusals if each.code is Code.FLAG_UNKNOWN]
    broken = [finding for node in cluster.nodes for finding in driver_findings(node.driver_problem)]
    findings = (*lacking, *planned.findings, *broken, *unusable_gpu_findings(cluster, config))
    return replace(planned, findings=findings, cluster=cluster)


def assumed_installation(engine: type[Engine], config: Config, engine_version: str | None) -> Installation:
    """For hardware that is only described: the release that was asked for, else this machine's, else the newest."""
    if engine_version and engine is DEFAULT_ENGINE:
        return Installation(engine_version)
    return found_or_newest(engine, config.engines)


def _with_answers(config: Config, cluster: Cluster) -> Cluster:
    """Asks this machine's engines. Their answer holds for each node that was found to have the same ones."""
    unasked = detect_engines(config.engines)
    answered = ask_engines(config.engines)
    nodes = (replace(node, installations=answered) if node.installations == unasked else node for node in cluster.nodes)
    return Cluster(tuple(nodes))


def _with_engines(config: Config, cluster: Cluster, engine_version: str | None) -> Cluster:
    """Described nodes have every engine, and a release that was asked for stands in for the installed one."""
    asked = {DEFAULT_ENGINE.name: Installation(engine_version)} if engine_version else {}
    described = {}
    if any(node.installations is None for node in cluster.nodes):
        described = {name: assumed_installation(engine, config, engine_version) for name, engine in ENGINES.items()}
    nodes = (
        replace(node, installations=described if node.installations is None else {**node.installations, **asked})
        for node in cluster.nodes
    )
    return Cluster(tuple(nodes))
