"""Carries out `reconcile`'s moves, and gathers what it needs to decide the next ones."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from typing import Any

import aiohttp

from moorage.engines.causes import Cause
from moorage.planning.room import Device
from moorage.runtime.agent import Agent, Sighting
from moorage.runtime.assignment import Assignment
from moorage.runtime.decisions.instance import Instance, Move, Phase, after
from moorage.runtime.decisions.reconcile import Seen, reconcile
from moorage.runtime.heartbeat import BEAT_SECONDS
from moorage.runtime.host import Host, NodeError
from moorage.runtime.journal import Journal
from moorage.runtime.pinning import hub_token
from moorage.runtime.run import Run
from moorage.spec.findings import Code

PROGRESS_EVENT_SECONDS = 3
SILENT_NODE_SECONDS = 2


class Fleet:
    """Lives on the controller's event loop, so it needs no locks."""

    def __init__(
        self,
        host: Host,
        journal: Journal,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        on_news: Callable[[], None],
    ) -> None:
        self.instances: dict[str, Instance] = {}
        self.runs: dict[str, Run] = {}
        self._host = host
        self._journal = journal
        self._session = session
        self._tasks = tasks
        self._on_news = on_news
        self._heard_at: dict[str, float] = {}
        self._work: dict[str, asyncio.Task[None]] = {}

    def step(self, wanted: Mapping[str, Assignment], capacity: Mapping[Device, int]) -> bool:
        """Move until nothing is left to do but wait. Returns whether anything moved."""
        for id_, instance in self.instances.items():
            ongoing = self.runs[id_].endpoint.ongoing if id_ in self.runs else 0
            self.instances[id_] = replace(instance, ongoing=ongoing, assignment=wanted.get(id_, instance.assignment))
        now, moved = time.monotonic(), False
        while moves := reconcile(wanted, Seen(self.instances, capacity, now)):
            for move in moves:
                before = self.instances.get(move.id) or Instance(wanted[move.id], Phase.GONE, now)
                self.instances[move.id] = after(before, move, now)
                if move.to is not before.phase:
                    self._enter(move, before)
                    moved = True
        return moved

    def retry_failed(self) -> None:
        """End the long rest of every failed replica: the operator may have mended the cause."""
        for id_, instance in self.instances.items():
            if instance.phase is Phase.FAILED:
                self._note(id_, since=float("-inf"))

    def see(self, node: str, sightings: Mapping[str, Sighting]) -> None:
        self._heard_at[node] = time.monotonic()
        for id_, run in self.runs.items():
            if sighting := sightings.get(run.id):
                replica = run.assignment.replica
                self._journal.add_lines(replica.model, replica.name, node, sighting.lines)
                if fault := run.see(node, sighting):
                    self._note_fault(id_, fault)

    def lose(self, node: str, why: str) -> None:
        for id_, instance in self.instances.items():
            if node in instance.assignment.nodes:
                self._note_fault(id_, Cause(Code.NODE_LOST, f"{node} was lost: {why}"))
                if id_ in self.runs:
                    self.runs[id_].forget(node)

    def cancel_work(self) -> None:
        for task in self._work.values():
            task.cancel()

    def _enter(self, move: Move, before: Instance) -> None:
        id_, assignment = move.id, before.assignment
        if id_ in self._work:
            self._work.pop(id_).cancel()
        if text := _event_text(move, before, time.monotonic()):
            self._journal.record(assignment.replica.name, text)
        match move.to:
            case Phase.DOWNLOADING:
                self._begin(id_, self._download(assignment))
            case Phase.STARTING:
                self.runs[id_] = Run(assignment, self._host)
                self._begin(id_, self.runs[id_].start(self._session))
            case Phase.READY | Phase.DRAINING:
                self._begin(id_, self.runs[id_].watch(self._session, lambda: self._stall_seconds(id_)))
            case Phase.STOPPING:
                endpoint = self.runs[id_].endpoint
                endpoint.lost, endpoint.excused = True, self._is_excused(assignment, move.fault or before.fault)
                self._begin(id_, self.runs[id_].stop(gently=before.phase is Phase.DRAINING and not before.fault))
            case Phase.RESTING | Phase.FAILED:
                self.runs.pop(id_, None)
            case Phase.GONE:
                self.runs.pop(id_, None)
                del self.instances[id_]

    def _begin(self, id_: str, work: Coroutine[Any, Any, Cause | None]) -> None:
        async def report() -> None:
            try:
                fault = await work
            except NodeError as cause:
                fault = Cause(Code.REPLICA_FAILED, f"its node could not run it: {cause}")
            if fault:
                self._note_fault(id_, fault)
            else:
                self._note(id_, done=True)

        self._work[id_] = self._tasks.create_task(report())
        self._work[id_].add_done_callback(lambda _: work.close())  # It may be cancelled before it begins.

    async def _download(self, assignment: Assignment) -> Cause | None:
        needs = [(node, source) for node in assignment.nodes for source in assignment.sources.all()]
        token = hub_token() if any(source.commit for _, source in needs) else None
        told_at = 0.0
        while True:
            fetches = [
                (node, source, await self._host.call(node, Agent.fetch, source, token)) for node, source in needs
            ]
            for node, _, fetch in fetches:
                if fetch.problem:
                    return replace(fetch.problem, summary=f"on {node}, {fetch.problem.summary}")
            if all(fetch.folder for _, _, fetch in fetches):
                return None
            if progress := ", ".join(
                f"{source.name} {fetch.progress}" for _, source, fetch in fetches if fetch.progress
            ):
                self._note(assignment.id, reason=progress)
                if time.monotonic() - told_at > PROGRESS_EVENT_SECONDS:
                    told_at = time.monotonic()
                    self._journal.record(assignment.replica.name, f"downloading {progress}")
            await asyncio.sleep(BEAT_SECONDS)

    def _is_excused(self, assignment: Assignment, fault: Cause | None) -> bool:
        """The engines of a frozen node may reach `timeouts.stall` before the node counts as lost."""
        silent = (time.monotonic() - self._heard_at.get(node, 0) > SILENT_NODE_SECONDS for node in assignment.nodes)
        return fault is None or fault.code is Code.NODE_LOST or any(silent)

    def _stall_seconds(self, id_: str) -> float:
        """Looked up each time, since `apply` changes it in place."""
        return self.instances[id_].assignment.model.timeouts.stall

    def _note_fault(self, id_: str, fault: Cause) -> None:
        """The first fault of a phase is the cause; the rest follow from it."""
        if self.instances[id_].fault is None:
            self._note(id_, fault=fault)

    def _note(self, id_: str, **seen: Any) -> None:
        self.instances[id_] = replace(self.instances[id_], **seen)
        self._on_news()


def _event_text(move: Move, before: Instance, now: float) -> str | None:
    match move.to:
        case Phase.STARTING:
            return f"starting on {', '.join(before.assignment.nodes)}"
        case Phase.READY:
            return f"ready after {now - before.since:.0f} s" if before.phase is Phase.STARTING else "ready"
        case Phase.DRAINING:
            return "draining"
        case Phase.RESTING:
            return f"restarting: {move.reason}"
        case Phase.FAILED:
            return f"failed: {move.reason}"
        case Phase.GONE if before.phase is Phase.STOPPING:
            return f"stopped: {before.reason}"
    return None
