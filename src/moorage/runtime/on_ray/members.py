"""Ray's nodes as members of our cluster: named, checked, and each with an agent."""

import time
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import ray

from moorage.runtime.hardware import is_named
from moorage.runtime.on_ray.actor import ask_for_software, software_reader, start_agent
from moorage.spec.cluster import Node
from moorage.spec.findings import Code, Finding, Fix, Severity

NAME_LABEL = "moorage/name"
GREETING_SECONDS = 30


@dataclass(frozen=True)
class Member:
    name: str
    node_id: str
    address: str
    gpu_count: int
    """As Ray counts them."""
    agent: Any


def admit(entries: Sequence[Mapping[str, Any]], taken: Iterable[str]) -> tuple[list[Member], dict[str, Finding]]:
    """From rows of `ray.nodes()`: the nodes that can run our agent, and by node id why the others cannot."""
    ours, deadline = software_reader()(), time.monotonic() + GREETING_SECONDS
    asked = [(entry, ask_for_software(entry["NodeID"])) for entry in entries]
    members, refused, names = [], {}, set(taken)
    for entry, answer in sorted(asked, key=lambda each: (each[0]["NodeManagerAddress"], each[0]["NodeManagerPort"])):
        name, node_id, address = _name_of(entry, names), entry["NodeID"], entry["NodeManagerAddress"]
        try:
            theirs = ray.get(answer, timeout=max(deadline - time.monotonic(), 0.1))
        except (ray.exceptions.RayError, TimeoutError) as cause:
            refused[node_id] = silent(name, cause)
            continue
        if theirs == ours:
            names.add(name)
            gpu_count = int(entry["Resources"].get("GPU", 0))
            members.append(Member(name, node_id, address, gpu_count, start_agent(node_id, address)))
        else:
            message = f"{name} ({address}) is left out: it has {theirs}, and this machine has {ours}"
            fixes = (Fix("install the same releases in the environment that runs `ray start` there"),)
            refused[node_id] = Finding(Code.NODE_MISMATCH, Severity.WARNING, message, fixes=fixes)
    return members, refused


def silent(name: str, cause: Exception) -> Finding:
    why = "it did not answer in time" if isinstance(cause, TimeoutError) else str(cause).strip().splitlines()[-1]
    return Finding(Code.NODE_LOST, Severity.WARNING, f"{name} is left out, as our agent does not run there\n{why}")


def _name_of(entry: Mapping[str, Any], taken: Container[str]) -> str:
    name = entry.get("Labels", {}).get(NAME_LABEL) or entry["NodeManagerHostname"]
    return next(each for number in count(1) if (each := name if number == 1 else f"{name}-{number}") not in taken)


def as_leasable(node: Node, member: Member, ray_names: Sequence[str]) -> tuple[Node, list[Finding]]:
    """The node as the planner should see it: a card that Ray will not lease to us counts as full."""
    free = {gpu.index for gpu in node.gpus if any(is_named(gpu, name) for name in ray_names)}
    gpus = tuple(gpu if gpu.index in free else replace(gpu, used_bytes=gpu.card.total_bytes) for gpu in node.gpus)
    findings = []
    if held := member.gpu_count - len(ray_names):
        message = f"other Ray jobs hold {held} of the {member.gpu_count} cards of {node.name}"
        findings.append(Finding(Code.GPUS_HELD_ELSEWHERE, Severity.NOTE, message, fixes=(Fix("see `ray status`"),)))
    if len(free) < len(ray_names) or (gpus and not member.gpu_count):
        message = f"on {node.name}, Ray counts {member.gpu_count} GPUs and the driver shows {len(gpus)}"
        fixes = (Fix("start Ray where the cards are visible, and leave out --num-gpus"),)
        findings.append(Finding(Code.GPU_NOT_EXPOSED, Severity.WARNING, message, fixes=fixes))
    # A node whose cards were never given to Ray is a CPU node.
    return replace(node, gpus=gpus if member.gpu_count else ()), findings
