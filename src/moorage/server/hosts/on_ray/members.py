"""Ray's nodes as members of our cluster: named, checked, and each with an agent."""

import secrets
import threading
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import ray

from moorage.agent.nvml import is_named, may_be_named
from moorage.server.hosts.link import AgentLink
from moorage.server.hosts.on_ray.actor import ask_for_software, software_reader, start_agent
from moorage.spec.cluster import Node
from moorage.spec.findings import Code, Finding, Fix, Severity
from moorage.spec.installation import Installation

NAME_LABEL = "moorage/name"
ASK_AGAIN_SECONDS = 60

Entry = Mapping[str, Any]


@dataclass(eq=False)
class Member:
    """One node, for as long as one agent runs on it."""

    name: str
    node_id: str
    address: str
    gpu_count: int
    """As Ray counts them."""
    agent: Any
    session: str = field(default_factory=lambda: secrets.token_hex(8))
    node: Node | None = None
    """Read once, before our own engines count as memory in use."""
    installations: dict[str, Mapping[str, Installation]] = field(default_factory=dict)
    """By `engines_key`."""
    link: AgentLink | None = None
    given_up: threading.Event = field(default_factory=threading.Event)


class Admissions:
    """Asks each node that is not yet a member what it has installed. A frozen one may never answer."""

    def __init__(self) -> None:
        self.refused: dict[str, Finding] = {}
        """By node id."""
        self._ours = software_reader()()
        self._asked: dict[str, ray.ObjectRef[str]] = {}
        self._ask_again_at: dict[str, float] = {}

    def have_answers(self, strangers: Sequence[Entry], within: float = 0) -> bool:
        """`strangers` are rows of `ray.nodes()`."""
        ids = {entry["NodeID"] for entry in strangers}
        self.refused = {node_id: why for node_id, why in self.refused.items() if node_id in ids}
        self._asked = {node_id: answer for node_id, answer in self._asked.items() if node_id in ids}
        for node_id in ids - self._asked.keys():
            if time.monotonic() >= self._ask_again_at.get(node_id, 0):
                self._asked[node_id] = ask_for_software(node_id)
        answers = list(self._asked.values())
        return bool(answers and ray.wait(answers, num_returns=len(answers), timeout=within)[0])

    def admit(self, strangers: Sequence[Entry], taken: Iterable[str], within: float) -> list[Member]:
        self.have_answers(strangers, within)
        members, names = [], set(taken)
        for entry in sorted(strangers, key=lambda entry: (entry["NodeManagerAddress"], entry["NodeManagerPort"])):
            name, node_id, address = _name_of(entry, names), entry["NodeID"], entry["NodeManagerAddress"]
            if self._is_fit(node_id, f"{name} ({address})", waited=within > 0):
                names.add(name)
                gpu_count = int(entry["Resources"].get("GPU", 0))
                members.append(Member(name, node_id, address, gpu_count, start_agent(node_id, address)))
        return members

    def refuse(self, node_id: str, why: Finding) -> None:
        self.refused[node_id] = why
        self._asked.pop(node_id, None)
        self._ask_again_at[node_id] = time.monotonic() + ASK_AGAIN_SECONDS

    def _is_fit(self, node_id: str, called: str, *, waited: bool) -> bool:
        if node_id not in self._asked:
            return False
        try:
            theirs = ray.get(self._asked[node_id], timeout=0)
        except TimeoutError as cause:
            if waited:
                self.refused[node_id] = silent(called, cause)
            return False
        except ray.exceptions.RayError as cause:
            self.refuse(node_id, silent(called, cause))
            return False
        if theirs != self._ours:
            message = f"{called} is left out: it has {theirs}, and this machine has {self._ours}"
            fixes = (Fix("install the same releases in the environment that runs `ray start` there"),)
            self.refuse(node_id, Finding(Code.NODE_MISMATCH, Severity.WARNING, message, fixes=fixes))
            return False
        del self._asked[node_id]
        self.refused.pop(node_id, None)
        return True


def why_silent(cause: Exception) -> str:
    return "it did not answer in time" if isinstance(cause, TimeoutError) else str(cause).strip().splitlines()[-1]


def silent(name: str, cause: Exception) -> Finding:
    message = f"{name} is left out, as our agent does not run there\n{why_silent(cause)}"
    return Finding(Code.NODE_LOST, Severity.WARNING, message)


def _name_of(entry: Entry, taken: Container[str]) -> str:
    name = entry.get("Labels", {}).get(NAME_LABEL) or entry["NodeManagerHostname"]
    return next(each for number in count(1) if (each := name if number == 1 else f"{name}-{number}") not in taken)


def as_leasable(node: Node, member: Member, ray_names: Sequence[str]) -> tuple[Node, list[Finding]]:
    """The node as the planner should see it: a GPU that Ray will not lease to us counts as full."""
    free = {gpu.index for gpu in node.gpus if any(is_named(gpu, name) for name in ray_names)}
    gpus = tuple(gpu if gpu.index in free else replace(gpu, used_bytes=gpu.card.total_bytes) for gpu in node.gpus)
    findings = []
    if held := member.gpu_count - len(ray_names):
        message = f"other Ray jobs hold {held} of the {member.gpu_count} cards of {node.name}"
        findings.append(Finding(Code.GPUS_HELD_ELSEWHERE, Severity.NOTE, message, fixes=(Fix("see `ray status`"),)))
    unusable = sum(any(may_be_named(gpu, name) for name in ray_names) for gpu in node.unusable_gpus)
    if len(free) + unusable < len(ray_names) or (gpus and not member.gpu_count):
        message = f"on {node.name}, Ray counts {member.gpu_count} GPUs and the driver shows {len(gpus)}"
        fixes = (Fix("start Ray where the cards are visible, and leave out --num-gpus"),)
        findings.append(Finding(Code.GPU_NOT_EXPOSED, Severity.WARNING, message, fixes=fixes))
    # A node whose GPUs were never given to Ray is a CPU node.
    return replace(node, gpus=gpus if member.gpu_count else ()), findings
