"""The nodes: which are alive, which were lost and why, and the cards that we hold on them."""

import asyncio
import time
from collections.abc import Set

from moorage.planning.replanning import with_drained
from moorage.runtime.assignment import CardId
from moorage.runtime.fleet import Fleet
from moorage.runtime.heartbeat import until_lost
from moorage.runtime.host import Host
from moorage.runtime.journal import Journal
from moorage.runtime.threads import off_the_loop
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import CannotRunError, Code, Finding, Severity

LOOK_FOR_NODES_SECONDS = 2
LOOK_FOR_CARDS_SECONDS = 30
"""While a replica has no place, in case another job has given cards back."""


class Roster:
    def __init__(self, host: Host, cluster: Cluster, journal: Journal, tasks: asyncio.TaskGroup, fleet: Fleet) -> None:
        self.cluster = Cluster(())
        """Lost nodes stay in it, so that losing the last GPU does not turn it into a cluster of CPUs."""
        self.newcomers: set[str] = set()
        """Until the controller has planned with them."""
        self._host = host
        self._journal = journal
        self._tasks = tasks
        self._fleet = fleet
        self._heartbeats: dict[str, asyncio.Task[None]] = {}
        self._lost: dict[str, str] = {}
        self._to_abandon: set[str] = set()
        self._held: Set[CardId] = set()
        self._looked_at = self._surveyed_at = time.monotonic()
        self._welcome(cluster)

    @property
    def alive(self) -> Cluster:
        return Cluster(tuple(node for node in self.cluster.nodes if node.name not in self._lost))

    @property
    def findings(self) -> list[Finding]:
        lost = (
            Finding(Code.NODE_LOST, Severity.WARNING, f"{name} was lost: {why}") for name, why in self._lost.items()
        )
        return [*lost, *self._host.findings]

    def without_lost(self, config: Config) -> Config:
        """To the planner, a lost node is a drained one."""
        return with_drained(config, self._lost)

    async def abandon_lost(self) -> None:
        while self._to_abandon:
            await self._abandon(self._to_abandon.pop())

    async def look_for_more(self, config: Config, *, short_of_room: bool) -> None:
        """Take new or returning nodes into use."""
        now = time.monotonic()
        if now - self._looked_at > LOOK_FOR_NODES_SECONDS:
            self._looked_at = now
            due = short_of_room and now - self._surveyed_at > LOOK_FOR_CARDS_SECONDS
            if due or await off_the_loop(self._host.has_news):
                await self.survey(config)

    async def survey(self, config: Config) -> None:
        self._welcome(await off_the_loop(lambda: self._host.survey(config)))
        self._looked_at = self._surveyed_at = time.monotonic()

    async def hold(self, cards: Set[CardId]) -> None:
        wanted = {card for card in cards if card[0] not in self._lost}
        if wanted != self._held:
            try:
                await off_the_loop(lambda: self._host.hold(wanted))
            except CannotRunError:
                self._surveyed_at = self._looked_at = float("-inf")  # Our picture of the free cards is out of date.
                raise
            self._held = wanted

    def close(self) -> None:
        for heartbeat in self._heartbeats.values():
            heartbeat.cancel()

    async def _abandon(self, name: str) -> None:
        await off_the_loop(lambda: self._host.abandon(name))
        self._held = {card for card in self._held if card[0] != name}

    def _welcome(self, surveyed: Cluster) -> None:
        # A node that was lost during the survey is in it by mistake.
        nodes = {node.name: node for node in surveyed.nodes if node.name not in self._to_abandon}
        for name in nodes.keys() - self._heartbeats.keys():
            if self.cluster.nodes:
                self.newcomers.add(name)
                self._journal.record(name, "is back" if self._lost.pop(name, None) else "has joined")
            self._heartbeats[name] = self._tasks.create_task(self._watch(name))
        self.cluster = Cluster(tuple(({node.name: node for node in self.cluster.nodes} | nodes).values()))

    async def _watch(self, name: str) -> None:
        why = await until_lost(self._host, name, self._fleet.see)
        del self._heartbeats[name]
        self._lost[name] = why
        self._to_abandon.add(name)
        self._journal.record(name, f"lost: {why}")
        self._fleet.lose(name, why)
