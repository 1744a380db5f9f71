"""A Ray cluster as a host: an agent on each node, and a lease on each card in use."""

import atexit
import os
import time
from collections.abc import Callable, Set
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from typing import Concatenate

import ray

from moorage.runtime.agent import Agent
from moorage.runtime.assignment import CardId
from moorage.runtime.diagnosis import engine_findings
from moorage.runtime.hardware import is_named
from moorage.runtime.host import NodeError, P, T
from moorage.runtime.on_ray.actor import ask_for_engines
from moorage.runtime.on_ray.connection import connect
from moorage.runtime.on_ray.leases import Lease, claim_free
from moorage.runtime.on_ray.members import Admissions, Entry, Member, as_leasable, silent
from moorage.runtime.rehearsal import described_as
from moorage.runtime.threads import in_background
from moorage.spec.cluster import Cluster, Node
from moorage.spec.config import Config, Engines
from moorage.spec.findings import CannotRunError, Code, Finding, Severity, error

SURVEY_SECONDS = 90
CLOSE_SECONDS = 8
GREETING_SECONDS = 30


class RayHost:
    def __init__(self, address: str, described: Cluster | None = None) -> None:
        """With `described`, that is where each node's card list comes from."""
        self.findings: tuple[Finding, ...] = ()
        self._described = described
        self._members: dict[str, Member] = {}
        self._nodes: dict[str, Node] = {}
        self._admissions = Admissions()
        self._patience = GREETING_SECONDS
        self._engines_read_for: Engines | None = None
        self._leases: dict[CardId, Lease] = {}
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            connect(address)

    def has_news(self) -> bool:
        return self._admissions.have_answers(self._strangers())

    def survey(self, config: Config) -> Cluster:
        # Only the first survey waits for nodes. Later, one that is frozen must not hold up the others' recovery.
        newcomers = self._admissions.admit(self._strangers(), self._members, self._patience)
        self._patience = 0
        self._members |= {member.name: member for member in newcomers}
        self._read_engines_again(config)
        self._read_hardware(config)

        free = self._claim_free(set(self._members))
        for lease in free:
            lease.release()
        nodes, findings = [], list(self._admissions.refused.values())
        for name, member in sorted(self._members.items()):
            ray_names = [lease.ray_name for lease in (*free, *self._leases.values()) if lease.node_id == member.node_id]
            node, noticed = as_leasable(self._nodes[name], member, ray_names)
            nodes.append(node)
            findings += noticed
        workers = [node for node in nodes if node.gpus] or nodes
        unequal = engine_findings({node.name: node.engines or {} for node in workers})
        self.findings = (*findings, *(each for each in unequal if each.severity is Severity.WARNING))
        return Cluster(tuple(nodes))

    def hold(self, cards: Set[CardId]) -> None:
        needed = cards - self._leases.keys()
        claimed = self._claim_free({node for node, _ in needed}) if needed else []
        gained = {card: lease for lease in claimed if (card := self._card_of(lease)) in needed}
        refused = sorted(needed - gained.keys())
        for lease in claimed:
            if refused or lease not in gained.values():
                lease.release()
        if refused:
            named = ", ".join(f"card {index} of {node}" for node, index in refused)
            raise CannotRunError(error(Code.GPUS_HELD_ELSEWHERE, f"Ray did not lease us {named}", "see `ray status`"))
        self._leases |= gained
        for card in self._leases.keys() - cards:
            self._leases.pop(card).release()

    def address_of(self, node: str) -> str:
        return self._member(node).address

    def gpus_counted_on(self, node: str) -> int | None:
        return self._member(node).gpu_count

    async def call(self, node: str, method: Callable[Concatenate[Agent, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            result: T = await getattr(self._member(node).agent, method.__name__).remote(*args, **kwargs)
        except ray.exceptions.RayTaskError as cause:
            raise NodeError(str(cause.cause)) from cause
        except ray.exceptions.RayError as cause:
            raise NodeError("its agent has ended") from cause
        return result

    def abandon(self, node: str) -> None:
        if member := self._members.pop(node, None):
            self._nodes.pop(node, None)
            ray.kill(member.agent)  # Its engines die with it.
            self.hold({card for card in self._leases if card[0] != node})

    def close(self) -> None:
        if wait([in_background(self._leave)], CLOSE_SECONDS).not_done:
            # The head is gone. Ray ends this process within a minute, and would hang its exit until then.
            atexit.register(os._exit, 1)

    def _leave(self) -> None:
        for name in list(self._members):
            self.abandon(name)
        if self._owns_connection:
            ray.shutdown()

    def _strangers(self) -> list[Entry]:
        known = {member.node_id for member in self._members.values()}
        return [entry for entry in ray.nodes() if entry["Alive"] and entry["NodeID"] not in known]

    def _read_engines_again(self, config: Config) -> None:
        if config.engines != self._engines_read_for:
            self._engines_read_for = config.engines
            asked = {name: ask_for_engines(self._members[name].node_id, config) for name in self._nodes}
            for name, answer in asked.items():
                with suppress(ray.exceptions.RayError):  # A node that does not answer is the heartbeat's business.
                    self._nodes[name] = replace(self._nodes[name], engines=ray.get(answer, timeout=SURVEY_SECONDS))

    def _read_hardware(self, config: Config) -> None:
        """Once for each node, before our own engines count as memory in use."""
        unread = {name: member for name, member in self._members.items() if name not in self._nodes}
        asked = {name: member.agent.survey.remote(config, None) for name, member in unread.items()}
        deadline = time.monotonic() + SURVEY_SECONDS
        for name, answer in asked.items():
            try:
                node = ray.get(answer, timeout=max(deadline - time.monotonic(), 0.1))
                self._nodes[name] = described_as(replace(node, name=name), self._described)
            except (ray.exceptions.RayError, TimeoutError) as cause:
                self._admissions.refuse(unread[name].node_id, silent(name, cause))
                self.abandon(name)

    def _claim_free(self, nodes: Set[str]) -> list[Lease]:
        members = [self._members[name] for name in nodes & self._members.keys()]
        held = [node for node, _ in self._leases]
        return claim_free({member.node_id: member.gpu_count - held.count(member.name) for member in members})

    def _card_of(self, lease: Lease) -> CardId | None:
        name = next(name for name, member in self._members.items() if member.node_id == lease.node_id)
        return next(((name, gpu.index) for gpu in self._nodes[name].gpus if is_named(gpu, lease.ray_name)), None)

    def _member(self, node: str) -> Member:
        if node not in self._members:
            raise NodeError(f"{node} has left the cluster")
        return self._members[node]
