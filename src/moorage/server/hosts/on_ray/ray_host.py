"""A Ray cluster as a host: an agent on each node, and a lease on each GPU in use."""

import atexit
import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import ray

from moorage.agent.diagnosis import broken_on, engine_findings, unusable_gpu_findings
from moorage.controller.events import SurveyedNode
from moorage.controller.revision import engines_key
from moorage.engines.registry import ask_engines, detect_engines
from moorage.planning.rehearsal import described_as
from moorage.planning.room import Device
from moorage.server.hosts.host import Listener, NodeSurvey
from moorage.server.hosts.link import AgentLink
from moorage.server.hosts.on_ray.actor import ask_engines_gently, ask_for_engines
from moorage.server.hosts.on_ray.calls import answers, sync
from moorage.server.hosts.on_ray.connection import connect
from moorage.server.hosts.on_ray.examining import examine_all
from moorage.server.hosts.on_ray.holdings import Holdings
from moorage.server.hosts.on_ray.members import Admissions, Entry, Member, as_leasable, silent
from moorage.server.threads import in_background
from moorage.spec.checkup import NodeFacts
from moorage.spec.cluster import Cluster, workers_of
from moorage.spec.config import Config, Engines
from moorage.spec.findings import CannotRunError, Code, Severity, error
from moorage.spec.installation import Installation
from moorage.spec.node_messages import NodeSpec
from moorage.spec.routes import Activity

SURVEY_SECONDS = 90
ANSWER_SECONDS = 200
"""Longer than a node waits for its engine's answer."""
CLOSE_SECONDS = 8
GREETING_SECONDS = 60
"""As long as Ray itself gives a worker process to start."""
LOOK_FOR_NODES_SECONDS = 2


class RayHost:
    def __init__(self, address: str, described: Cluster | None = None) -> None:
        """With `described`, that is where each node's list of GPUs comes from."""
        self._described = described
        self._listener: Listener | None = None
        self._holdings = Holdings()
        self._background: list[ray.ObjectRef[dict[str, Installation]]] = []

        self._surveying = threading.Lock()
        """Guards the three below, and is held for as long as a survey takes."""
        self._admissions = Admissions()
        self._patience = GREETING_SECONDS
        self._surveyed_keys: Set[str] = set()

        self._lock = threading.Condition()
        """Guards the rest, and is never held over a call to Ray."""
        self._members: dict[str, Member] = {}
        """By node id. One that is given up stays until its agent and its leases are gone."""
        self._calls = 0
        self._closed = threading.Event()

        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            connect(address)

    def watch(self, listener: Listener) -> None:
        self._listener = listener
        threading.Thread(target=self._look_for_nodes, args=[listener], name="moorage-nodes", daemon=True).start()

    def survey(self, configs: Sequence[Config]) -> NodeSurvey:
        by_key = {engines_key(config): config for config in configs}
        with self._using_ray(), self._surveying:
            known = self._alive()
            self._admit(configs[0])
            for key, config in by_key.items():
                self._detect_engines(config, again=() if key in self._surveyed_keys else known)
            self._surveyed_keys = by_key.keys()
            leasable = self._holdings.leasable(self._alive())
            return self._as_survey(configs[0], leasable)

    def installations(self, config: Config, *, ask: bool = False) -> dict[str, Mapping[str, Installation]]:
        key = engines_key(config)
        with self._using_ray():
            self._detect_engines(config, again=() if key in self._surveyed_keys else self._alive())
            if ask:
                self._read_engines(config, self._unasked(key), ask_engines, ANSWER_SECONDS)
        return {member.name: member.installations[key] for member in self._alive() if key in member.installations}

    def ask_meanwhile(self, config: Config) -> None:
        with self._using_ray():
            for member in self._unasked(engines_key(config)):
                self._background.append(ask_for_engines(member.node_id, config, ask_engines_gently))

    def lease(self, gpus: Set[Device]) -> frozenset[Device]:
        with self._using_ray():
            return self._holdings.hold(gpus, self._alive())

    def assign(self, node: str, session: str, spec: NodeSpec) -> None:
        for member in self._alive():
            if member.session == session and member.link:
                member.link.assign(spec)

    def share(self, activity: Mapping[str, Activity]) -> None:
        for member in self._alive():
            if member.link:
                member.link.share(activity)

    def examine(self, config: Config) -> list[NodeFacts]:
        with self._using_ray():
            return examine_all(self._alive(), config)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            members = list(self._members.values())
        if wait([in_background(partial(self._leave, members))], CLOSE_SECONDS).not_done:
            # The head is gone. Ray ends this process within a minute, and would hang its exit until then.
            atexit.register(os._exit, 1)

    @contextmanager
    def _using_ray(self) -> Iterator[None]:
        """After `ray.shutdown`, any call to Ray would start a new cluster."""
        with self._lock:
            if self._closed.is_set():
                raise CannotRunError(error(Code.RAY_UNREACHABLE, "the server has left the Ray cluster"))
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                self._lock.notify_all()

    def _leave(self, members: Sequence[Member]) -> None:
        for member in members:
            member.given_up.set()
        for task in self._background:
            ray.cancel(task, force=True)
        for member in members:
            if member.link:
                member.link.close()
            self._give_up(member)
        with self._lock:
            is_unused = self._lock.wait_for(lambda: not self._calls, CLOSE_SECONDS / 2)
        if not is_unused:
            ray.nodes()  # It hangs if the head is gone, which tells `close` that from a call that is only slow.
        elif self._owns_connection:
            ray.shutdown()

    def _alive(self) -> list[Member]:
        with self._lock:
            members = [member for member in self._members.values() if member.node and not member.given_up.is_set()]
        return sorted(members, key=lambda member: member.name)

    def _strangers(self) -> list[Entry]:
        return [entry for entry in ray.nodes() if entry["Alive"] and entry["NodeID"] not in self._members]

    def _look_for_nodes(self, listener: Listener) -> None:
        while not self._closed.wait(LOOK_FOR_NODES_SECONDS):
            # Ray's head may be out of reach for a while, and we may have closed.
            with suppress(ray.exceptions.RayError, CannotRunError), self._using_ray(), self._surveying:
                if not self._patience and self._admissions.have_answers(self._strangers()):
                    listener.has_news()

    def _admit(self, config: Config) -> None:
        # Only the first survey waits for nodes. Later, one that is frozen must not hold up the others' recovery.
        newcomers = self._admissions.admit(self._strangers(), [each.name for each in self._alive()], self._patience)
        self._patience = 0
        with self._lock:
            self._members |= {member.node_id: member for member in newcomers}
        if self._closed.is_set():
            for member in newcomers:
                self._give_up(member)
        for member, node in answers({each: each.agent.survey.remote(config) for each in newcomers}, SURVEY_SECONDS):
            if isinstance(node, Exception):
                self._admissions.refuse(member.node_id, silent(member.name, node))
                self._give_up(member)
                continue
            member.installations[engines_key(config)] = node.installations or {}
            member.node = described_as(replace(node, name=member.name), self._described)
            if self._listener:
                member.link = AgentLink(member.name, member.session, self._listener)
                member.link.start(partial(sync, member), partial(self._lose, member, self._listener))

    def _lose(self, member: Member, listener: Listener, why: str) -> None:
        if not member.given_up.is_set():
            member.given_up.set()
            listener.lost(member.name, member.session, why)
            self._give_up(member)

    def _give_up(self, member: Member) -> None:
        member.given_up.set()
        with suppress(ray.exceptions.RayError):  # With the head gone, Ray ends the agent and the leases itself.
            ray.kill(member.agent)  # Its engines die with it.
            self._holdings.release_all_of(member)
        with self._lock:
            self._members.pop(member.node_id, None)

    def _unasked(self, key: str) -> list[Member]:
        return [
            each for each in self._alive() if any(one.is_unasked for one in each.installations.get(key, {}).values())
        ]

    def _detect_engines(self, config: Config, again: Container[Member]) -> None:
        """What was read for a config that is not in use may be out of date, so it is read `again`."""
        key = engines_key(config)
        unread = [member for member in self._alive() if member in again or key not in member.installations]
        self._read_engines(config, unread, detect_engines, SURVEY_SECONDS)

    def _read_engines(
        self,
        config: Config,
        members: Iterable[Member],
        read: Callable[[Engines], dict[str, Installation]],
        seconds: float,
    ) -> None:
        asked = {member: ask_for_engines(member.node_id, config, read) for member in members}
        for member, installations in answers(asked, seconds):
            if not isinstance(installations, Exception):  # A node that does not answer is the heartbeat's business.
                member.installations[engines_key(config)] = installations

    def _as_survey(self, config: Config, leasable: Mapping[str, Sequence[str]]) -> NodeSurvey:
        surveyed, findings = [], list(self._admissions.refused.values())
        for member in self._alive():
            assert member.node
            known = {key: member.installations[key] for key in self._surveyed_keys if key in member.installations}
            hardware = replace(member.node, installations=known.get(engines_key(config), {}))
            node, noticed = as_leasable(hardware, member, leasable.get(member.node_id, ()))
            surveyed.append(SurveyedNode(node, member.address, member.session, known))
            findings += noticed
        nodes = [each.node for each in surveyed]
        findings += unusable_gpu_findings(Cluster(tuple(nodes)), config)
        workers = workers_of(nodes)
        unequal = engine_findings({node.name: node.engines or {} for node in workers}, broken_on(workers))
        return NodeSurvey(
            tuple(surveyed), (*findings, *(each for each in unequal if each.severity is Severity.WARNING))
        )
