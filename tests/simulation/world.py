"""The server around `step`, with all that it talks to. Its public methods are what an operator or a fault can do."""

import itertools
import math
from dataclasses import dataclass, replace

from moorage.controller import effects, events
from moorage.controller import step as controller
from moorage.controller.jobs.job import Result
from moorage.controller.previews import outcome_of, preview_job
from moorage.controller.revision import Revision
from moorage.controller.state import Policy
from moorage.controller.status import status_of
from moorage.planning.room import Device
from moorage.spec.change import Outcome
from moorage.spec.installation import Installation
from simulation.agent import Agent
from simulation.clock import LATENCY_SECONDS, Clock
from simulation.engine import CRASH, STALL
from simulation.gateway import Gateway
from simulation.inputs import node_of, revision_of
from simulation.invariants import Invariants

INSTALLED = {"vllm": Installation("0.33.0")}
SHORTEST_TICK_SECONDS = 1
QUIET_SECONDS = 700
"""Longer than any wait of the controller's that ends with no other cause."""


@dataclass(eq=False)
class Command:
    """The server's own config, an `apply` or, with no revision, an `apply --cancel`."""

    revision: Revision | None
    allow_restarts: bool = False
    asked_at: float = math.inf
    answered_at: float = math.inf
    outcome: Outcome | None = None


class World:
    def __init__(self, cluster, config, *, seed=0, gateways=1, load_seconds=6, longest_tick=300, **policy):
        """`cluster` and `config` are as `inputs` describes them. Nothing happens until it is run."""
        self.clock, self.seed = Clock(), seed
        self.load_seconds, self.download_seconds, self.plan_seconds = load_seconds, 2, 0.1
        self.lease_seconds = 0.05
        revision, names = revision_of(config), tuple(f"gateway-{at}" for at in range(gateways))
        self.state = controller.initial_state(revision.config, Policy("secret", names, **policy))
        self.agents = {name: Agent(self, node_of(name, each)) for name, each in cluster.items()}
        self.gateways = [Gateway(self, name, self.state.table) for name in names]
        self.invariants = Invariants(self)
        self.commands, self.log, self.trace = {}, [], None
        self.leased, self.taken_by_others = set(), set()
        self.faults = {}
        """By model or by GPU."""
        self.is_calm = self.has_exited = False
        self.planner_fault = None
        self.stopping_since = None
        self.next_port = itertools.count(20000, 2).__next__
        self._tick_seconds, self._tick_at, self._active_at, self._surveyed_at = SHORTEST_TICK_SECONDS, math.inf, 0, 0
        self._longest_tick = longest_tick
        self._turns = itertools.cycle(self.gateways)
        self.startup = Command(revision)
        self.clock.after(LATENCY_SECONDS, self._submit_after_survey, self.startup)

    # Time

    @property
    def now(self):
        return self.clock.now

    def run(self, seconds):
        end = self.now + seconds
        while self._advance(end):
            pass
        self.clock.now = end
        return self

    def run_until(self, is_done, within=3600):
        end = self.now + within
        while not is_done():
            assert self._advance(end), f"it did not happen within {within} s"
        return self

    def run_until_quiet(self, within):
        """Whether the controller ceased to do anything but look for room."""
        end = self.now + within
        while self._advance(min(end, self._active_at + QUIET_SECONDS)):
            pass
        return self.has_exited or self._active_at + QUIET_SECONDS <= end

    def answer(self, command):
        return self.run_until(lambda: command.outcome) and command.outcome

    def _advance(self, end):
        if self.has_exited or min(self.clock.next_time, self._tick_at) > end:
            return False
        if self.clock.next_time <= self._tick_at:
            self.clock.run_next()
        else:
            # A real server ticks several times a second. Here they thin out for as long as nothing comes of them.
            self.clock.now, self._tick_at = self._tick_at, math.inf
            self._tick_seconds = min(self._tick_seconds * 3, self._longest_tick)
            self.tell(events.Tick)
        return True

    # The operator and the clients

    def apply(self, config, allow_restarts=False):
        command = Command(revision_of(config), allow_restarts)
        self._submit_after_survey(command)
        return command

    def undo(self, allow_restarts=False):
        command = Command(self.state.previous, allow_restarts)
        if command.revision:
            self._submit_after_survey(command)
        return command

    def cancel(self):
        command = Command(None)
        if not self.has_exited:
            self.tell(events.Cancelled, self._register(command))
        return command

    def dry_run(self, config, allow_restarts=False):
        revision = revision_of(config)
        if self.state.active.number:
            plan = preview_job(self.state, revision, dict.fromkeys(self.agents, INSTALLED)).run()
            return outcome_of(self.state.active, revision, plan, allow_restarts=allow_restarts)
        return None

    def shut_down(self):
        self.stopping_since = self.now if self.stopping_since is None else self.stopping_since
        self.tell(events.ShutdownRequested)

    def send(self, name, count=1, seconds=1):
        return next(self._turns).receive(name, count, seconds)

    def status(self):
        return status_of(self.state, {})

    # Faults. One that lasts is given the seconds that it does.

    def crash(self, model=None, which=None):
        """`which` counts round the processes. Without it, all of them crash."""
        for agent, process in self._chosen(model, which):
            agent.fail(process, CRASH)

    def stall(self, model=None, which=None):
        for agent, process in self._chosen(model, which):
            agent.fail(process, STALL, exits=False)

    def break_model(self, model, fault, seconds=math.inf):
        self.faults[model] = fault
        self._later(seconds, self.faults.pop, model, None)

    def break_gpu(self, node, gpu, fault="fails", seconds=math.inf):
        self.break_model(Device(node, gpu), fault, seconds)

    def hang_driver(self, node, seconds=math.inf):
        self.agents[node].driver_hangs = self.invariants.delay_was_injected = True
        self._later(seconds, self.agents[node].mend_driver)

    def cut(self, peer, seconds=math.inf):
        self._links[peer].is_cut = self.invariants.delay_was_injected = True
        self._later(seconds, self._links[peer].mend)

    def garble(self, peer, seconds=math.inf):
        self._links[peer].garble()
        self._later(seconds, self._links[peer].mend)

    def lose(self, node, seconds=math.inf, engines_survive=False, noticed_after=0):
        agent = self.agents[node]
        if not agent.is_lost:
            agent.lose(engines_survive=engines_survive)
            self.leased = {gpu for gpu in self.leased if gpu.node != node}
            self.clock.after(noticed_after, self.tell, events.NodeLost, node, agent.session, "it stopped answering")
            self._later(seconds, self.restore, node)

    def restore(self, node):
        if self.agents[node].is_lost:
            self.agents[node].restore()
            self._survey()

    def occupy(self, node, gpu, seconds=math.inf):
        """Another job takes the GPU, unless we hold it."""
        if (device := Device(node, gpu)) not in self.leased:
            self.taken_by_others.add(device)
            self._later(seconds, self.taken_by_others.discard, device)

    def break_planner(self, fault, seconds=math.inf):
        """It `raises`, is `slow`, `hangs`, or gives `nonsense`."""
        self.planner_fault = fault
        self._later(seconds, setattr, self, "planner_fault", None)

    def slow_leases(self, each_takes, seconds=math.inf):
        self._later(seconds, setattr, self, "lease_seconds", 0.05)
        self.lease_seconds = each_takes

    def calm_down(self):
        """Every fault ends, those that a config brings included, and so does the traffic."""
        self.is_calm, self.planner_fault, self._active_at = True, None, self.now
        self.faults.clear()
        self.taken_by_others.clear()
        for link in self._links.values():
            link.mend()
        for agent in self.agents.values():
            agent.mend_driver()
            self.restore(agent.name)
        for gateway in self.gateways:
            gateway.abandon_all()

    # What really runs

    def parts_of(self, id_):
        return [(agent, agent.processes[id_]) for agent in self.agents.values() if id_ in agent.processes]

    def alive(self, model=None):
        everyone = ((agent, each) for agent in self.agents.values() for each in agent.processes.values())
        return [(agent, it) for agent, it in everyone if it.is_alive and model in (None, it.spec.launch.replica.model)]

    def fault_of(self, spec):
        if self.is_calm:
            return None
        keys = (spec.launch.replica.model, *(Device(spec.part.node, gpu.index) for gpu in spec.part.gpus))
        return next((self.faults[key] for key in keys if key in self.faults), spec.launch.model.env.get("FAULT"))

    def _chosen(self, model, which):
        sound = [(agent, process) for agent, process in self.alive(model) if process.is_sound]
        return sound if which is None or not sound else [sound[which % len(sound)]]

    @property
    def _links(self):
        return {each.name: each.link for each in (*self.agents.values(), *self.gateways)}

    def _later(self, seconds, action, *arguments):
        if seconds < math.inf:
            self.clock.after(seconds, action, *arguments)

    # The server

    def tell(self, kind, *fields):
        if self.has_exited:
            return
        event = kind(self.now, *fields)
        self.state, asked = self.invariants.checked(controller.step, self.state, event)
        if self.trace is not None:
            self.trace.append((event, asked))
        for effect in asked:
            self._carry_out(effect)
        if kind is events.GatewayReported or any(type(each) is not effects.SurveyNodes for each in asked):
            self._tick_seconds, self._active_at = SHORTEST_TICK_SECONDS, self.now
        self._tick_at = min(self._tick_at, self.now + self._tick_seconds)

    def _carry_out(self, effect):  # noqa: C901  One case for each kind of effect.
        match effect:
            case effects.AssignNode(node, session, spec):
                self.agents[node].link.send(self.agents[node].take, session, spec)
            case effects.PublishRoutes(table):
                for gateway in self.gateways:
                    gateway.link.send(gateway.take, table)
            case effects.HoldLeases(gpus):
                self.clock.after(self.lease_seconds, self._lease, gpus)
            case effects.SurveyNodes():
                self._survey()
            case effects.RunJob(id_, job):
                self._run_job(id_, job)
            case effects.Answer(request, outcome):
                command = self.commands[request]
                command.outcome, command.answered_at = outcome, self.now
                if command is self.startup and not outcome.applied:
                    self.clock.after(0, self.shut_down)
            case effects.Record(subject, text):
                self.log.append((subject, text))
            case effects.Exit():
                self.has_exited = True

    def _register(self, command):
        request, command.asked_at = f"request-{len(self.commands)}", self.now
        self.commands[request] = command
        return request

    def _submit_after_survey(self, command):
        def submit():
            self.tell(events.Submitted, self._register(command), command.revision, command.allow_restarts)

        if command is not self.startup and self.startup.asked_at == math.inf:
            self.clock.after(LATENCY_SECONDS, self._submit_after_survey, command)
        else:
            self.clock.after(self._survey(command.revision), submit)

    def _survey(self, *more):
        """What it finds may be out of date when it arrives, but surveys arrive in order. Returns how long it takes."""
        found = dict.fromkeys((each.engines_key for each in (*self.state.revisions, *more)), INSTALLED)
        nodes = tuple(
            events.SurveyedNode(self._as_surveyed(agent.node), agent.name, agent.session, found)
            for agent in self.agents.values()
            if not agent.is_lost
        )
        seconds = max(self.lease_seconds, self._surveyed_at - self.now + 1e-6)
        self._surveyed_at = self.now + seconds
        self.clock.after(seconds, self.tell, events.NodesSurveyed, nodes)
        return seconds

    def _as_surveyed(self, node):
        full = {gpu for name, gpu in self.taken_by_others if name == node.name}
        gpus = (replace(gpu, used_bytes=gpu.card.total_bytes) if gpu.index in full else gpu for gpu in node.gpus)
        return replace(node, gpus=tuple(gpus)) if full else node

    def _lease(self, gpus):
        self.leased = {gpu for gpu in gpus if not self.agents[gpu.node].is_lost} - self.taken_by_others
        self.clock.after(LATENCY_SECONDS, self.tell, events.LeasesChanged, frozenset(self.leased))

    def _run_job(self, id_, job):
        """One that was cancelled is answered all the same, as when the two cross."""
        self.invariants.error_was_injected |= self.planner_fault not in (None, "slow")
        self.invariants.delay_was_injected |= self.planner_fault == "hangs"
        match self.planner_fault:
            case "raises":
                self.clock.after(self.plan_seconds, self.tell, events.PlanFailed, id_, "Its process died")
            case "nonsense":
                self.clock.after(self.plan_seconds, self.tell, events.Planned, id_, Result())
            case "slow" | None:
                seconds = 9 if self.planner_fault else self.plan_seconds
                self.clock.after(seconds, self.tell, events.Planned, id_, self.result_of(job))

    def result_of(self, job):
        return job.run()
