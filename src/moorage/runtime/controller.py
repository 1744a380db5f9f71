"""The controller: owns what should run, and keeps the fleet, the leases and the routes in step with it.

Two loops share its event loop. The quick one reconciles, and never waits for anything. The slow one
surveys, plans and leases, which may take seconds, so faults are handled meanwhile.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import aiohttp

from moorage.planning.problem import Problem
from moorage.planning.room import Device, empty_room
from moorage.runtime import reporting
from moorage.runtime.assignment import CardId
from moorage.runtime.decisions.arranging import Demand, arrange
from moorage.runtime.decisions.instance import HOLDS_MEMORY, Instance
from moorage.runtime.decisions.scaling import Load, Scale, rescale
from moorage.runtime.decisions.turns import Tenancy, claims_of
from moorage.runtime.fleet import Fleet
from moorage.runtime.heartbeat import BEAT_SECONDS
from moorage.runtime.host import Host
from moorage.runtime.intent import Deployment, Intent
from moorage.runtime.journal import Journal
from moorage.runtime.roster import Roster
from moorage.runtime.routes import Routes
from moorage.runtime.threads import off_the_loop
from moorage.spec.cluster import Cluster
from moorage.spec.findings import CannotRunError, Finding
from moorage.spec.plan import Plan
from moorage.spec.status import Status


class Controller:
    def __init__(
        self,
        host: Host,
        cluster: Cluster,
        deployment: Deployment,
        routes: Routes,
        journal: Journal,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.routes = routes
        self.journal = journal
        self.fleet = Fleet(host, journal, session, tasks, self.wake)
        self.roster = Roster(host, cluster, journal, tasks, self.fleet)
        self.intent = Intent(deployment)
        self.planning = asyncio.Lock()
        """Held from reading the intent to replacing it."""
        self.winding_down_since: float | None = None
        self._tasks = tasks
        self._news = asyncio.Event()
        self._loops: list[asyncio.Task[None]] = []
        self._scales: dict[str, Scale] = {}
        self._served_at: dict[str, float] = {}
        self._last_planned: tuple[Cluster, Deployment, Demand] | None = None
        self._unplaced: tuple[Finding, ...] = ()
        self._capacity: Mapping[Device, int] = {}

    async def start(self, plan: Plan) -> None:
        findings = [finding for finding in plan.findings if finding not in self.roster.findings]
        await self.pursue(
            self.intent.with_replicas(plan.cluster, (), plan.replicas).as_planned(plan.on_demand, findings)
        )
        self._loops = [self._tasks.create_task(loop) for loop in (self._keep_reconciled(), self._keep_planned())]

    def wake(self) -> None:
        self._news.set()

    def problem(self, deployment: Deployment | None = None) -> Problem:
        deployment = deployment or self.intent.deployment
        return Problem(self.roster.without_lost(deployment.config), self.roster.cluster, deployment.shapes)

    async def pursue(self, intent: Intent) -> None:
        """Lease its cards and make it the intent; or raise `CannotRunError` and change nothing."""
        await self.roster.hold(self._cards(intent))
        self.adopt(intent)

    def adopt(self, intent: Intent) -> None:
        config, now = intent.deployment.config, time.monotonic()
        if config is not self.intent.deployment.config:
            self.routes.configure(config)
        self.intent = replace(intent, assignments={}) if self.winding_down_since else intent
        self._scales = {name: self._scales.get(name, Scale(0, now)) for name in config.placed_models}
        self._capacity = empty_room(config, self.roster.cluster).free
        self._reconcile()
        self.routes.announce()

    def wind_down(self) -> None:
        self.winding_down_since = time.monotonic()
        self.adopt(self.intent)

    def is_drained(self) -> bool:
        """Whether every engine has stopped, and every request to a `url` model has ended or run out of time."""
        waited = time.monotonic() - (self.winding_down_since or 0)
        busy = (route.ongoing and waited < route.model.timeouts.drain for route in self.routes.models.values())
        return not self.fleet.instances and not any(busy)

    def close(self) -> None:
        for loop in self._loops:
            loop.cancel()
        self.fleet.cancel_work()
        self.roster.close()

    def wanted_instances(self) -> list[Instance]:
        return [self.fleet.instances[id_] for id_ in self.intent.assignments]

    def status(self) -> Status:
        wanted, config = self.intent.assignments, self.intent.deployment.config
        replicas = [
            reporting.replica_status(instance, self.fleet.runs.get(id_), wanted=id_ in wanted)
            for id_, instance in self.fleet.instances.items()
        ]
        for name, scale in self._scales.items():
            placed = [each.replica.index for each in wanted.values() if each.replica.model == name]
            why = self._why_unplaced(name) or "being planned"
            replicas += reporting.pending(name, scale.count - len(placed), placed, why)
        findings = (
            *reporting.failures(self.wanted_instances(), config),
            *self._unplaced,
            *self.roster.findings,
            *self.intent.remarks,
        )
        counts = {name: scale.count for name, scale in self._scales.items()}
        models = tuple(reporting.model_status(route, counts.get(name, 0)) for name, route in self.routes.models.items())
        replicas.sort(key=lambda replica: (replica.model, replica.index))
        return Status(findings, models, tuple(replicas), self.roster.alive)

    async def _keep_reconciled(self) -> None:
        while True:
            self._news.clear()
            self._reconcile()
            with suppress(TimeoutError):
                async with asyncio.timeout(BEAT_SECONDS):
                    await self._news.wait()

    def _reconcile(self) -> None:
        now, loads = time.monotonic(), self._loads()
        for name, model in self.intent.deployment.config.placed_models.items():
            self._scales[name] = rescale(self._scales[name], model, loads[name], now)
        changed = self.fleet.step(self.intent.assignments, self._capacity)

        by_model: dict[str, list[Instance]] = defaultdict(list)
        for instance in self.fleet.instances.values():
            by_model[instance.assignment.replica.model].append(instance)
        for name in self._scales:
            route, instances = self.routes.models[name], by_model[name]
            rehearsed = (each.assignment.stand_in.max_model_len for each in instances if each.assignment.stand_in)
            route.max_model_len = min(rehearsed, default=self.intent.lengths.get(name))
            down_for = now - self._served_at[name] if name in self._served_at else None
            changed |= reporting.update_route(
                route, instances, self.fleet.runs, down_for=down_for, unplaced=bool(self._why_unplaced(name))
            )
            route.required = bool(route.model.replicas.min) and name not in self.intent.left_out
            if route.endpoints:
                self._served_at[name] = now
        if changed:
            self.routes.announce()

    async def _keep_planned(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            async with self.planning:
                if self.winding_down_since:
                    return
                # In this order, so that no replica is still assigned to a node by the time it returns.
                await self.roster.abandon_lost()
                try:
                    await self._replan()
                    await self.roster.hold(self._cards(self.intent))
                except CannotRunError as refusal:
                    self._last_planned, self._unplaced = None, refusal.findings
                await self.roster.look_for_more(self.intent.deployment.config, short_of_room=bool(self._unplaced))

    async def _replan(self) -> None:
        intent, problem, demand = self.intent, self.problem(), self._demand()
        inputs = self.roster.alive, intent.deployment, demand
        if inputs == self._last_planned:
            return
        arrangement = await off_the_loop(lambda: arrange(problem, demand))
        kept = [each for each in intent.assignments.values() if each.replica in arrangement.replicas]
        added = [replica for replica in arrangement.replicas if replica not in demand.placed]
        intent = intent.with_replicas(problem.cluster, kept, added)
        await self.roster.hold(self._cards(intent))

        left = Counter(replica.model for replica in arrangement.replicas)
        for replica in arrangement.evicted:
            self.journal.record(replica.name, "making room for another model")
            self._scales[replica.model] = replace(self._scales[replica.model], count=left[replica.model])
        self._last_planned = inputs
        self.roster.newcomers.clear()
        self._unplaced = tuple(map(intent.graded, arrangement.findings))
        self.adopt(intent)

    def _demand(self) -> Demand:
        tenancies = list(map(Tenancy.of, self.wanted_instances()))
        claims = claims_of(self.problem(), tenancies, self._scales, self._loads(), time.monotonic())
        counts = {name: scale.count for name, scale in self._scales.items()}
        return Demand(
            tuple(each.replica for each in tenancies),
            counts,
            self.intent.lengths,
            claims,
            frozenset(self.roster.newcomers),
        )

    def _loads(self) -> dict[str, Load]:
        return {name: Load(route.ongoing, route.queued, route.last_used) for name, route in self.routes.models.items()}

    def _cards(self, intent: Intent) -> set[CardId]:
        leaving = (each.assignment for each in self.fleet.instances.values() if each.phase in HOLDS_MEMORY)
        return {card for assignment in (*intent.assignments.values(), *leaving) for card in assignment.cards}

    def _why_unplaced(self, name: str) -> str | None:
        return next((each.message.replace("\n", ". ") for each in self._unplaced if each.model in (name, None)), None)
