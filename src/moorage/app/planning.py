"""Planning: reads the models and the hardware, and hands them to the planner."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata

from moorage.planning.planner import make_plan
from moorage.planning.problem import Problem
from moorage.runtime.hardware import detect_cluster, installed_engines
from moorage.sizing.hub import read_model
from moorage.sizing.profiles import profile_for
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config, ModelConfig
from moorage.spec.findings import Finding, InputError, Location
from moorage.spec.plan import Plan

READERS = 8
_SOURCE_KEYS = {"model", "revision", "hf_overrides", "adapters", "runner", "trust_remote_code"}


def plan(
    config: Config, cluster: Cluster | None = None, *, allow_partial: bool = False, engine_version: str | None = None
) -> Plan:
    """Place every model of `config` on `cluster`, or on this machine when there is none.

    A refusal is a plan whose verdict is `fails`; input that cannot be read raises `InputError`.
    `allow_partial` keeps what fits, by priority. `engine_version` is the vLLM release to size for.
    """
    if engine_version is not None:
        engine_version = profile_for("vllm", engine_version).version
    shapes = read_shapes(config)
    cluster = detect_cluster(config) if cluster is None else cluster
    problem = Problem(config, _with_engines(config, cluster, engine_version), shapes)
    return replace(make_plan(problem, allow_partial=allow_partial), cluster=cluster)


def _with_engines(config: Config, cluster: Cluster, engine_version: str | None) -> Cluster:
    """Described nodes have both engines, and a release that was asked for stands in for the installed one."""
    asked = {"vllm": engine_version} if engine_version else {}
    described = {}
    if any(node.engines is None for node in cluster.nodes):
        vllm = engine_version or profile_for("vllm", installed_engines(config).get("vllm")).version
        described = {"vllm": vllm, "builtin": metadata.version("moorage")}
    nodes = (
        replace(node, engines=described if node.engines is None else {**node.engines, **asked})
        for node in cluster.nodes
    )
    return Cluster(tuple(nodes))


def read_shapes(config: Config) -> dict[str, ModelShape]:
    """Each source is read once, and all errors are raised together."""
    reads: dict[str, Future[ModelShape]] = {}
    with ThreadPoolExecutor(READERS) as readers:
        for model in config.placed_models.values():
            if _source_of(model) not in reads:
                reads[_source_of(model)] = readers.submit(read_model, model)
    shapes, findings = {}, []
    for name, model in config.placed_models.items():
        try:
            shapes[name] = reads[_source_of(model)].result()
        except InputError as unreadable:
            findings += [_located(finding, name, config) for finding in unreadable.findings]
    if findings:
        raise InputError(*findings)
    return shapes


def _source_of(model: ModelConfig) -> str:
    return json.dumps(model.model_dump(include=_SOURCE_KEYS), sort_keys=True)


def _located(finding: Finding, name: str, config: Config) -> Finding:
    location: Location = finding.location
    if location.file is None:
        location = config.locate("models", name, location.path or "model")
    return replace(finding, model=finding.model or name, location=location)
