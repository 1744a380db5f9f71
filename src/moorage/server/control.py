"""The control loop with all that its effects need. `serve` and `verify` both run on it."""

import secrets
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

from moorage.agent.hardware import usable_ram
from moorage.controller import effects, events
from moorage.controller.jobs.job import Result
from moorage.controller.revision import Revision
from moorage.controller.rollouts import STOPPED
from moorage.controller.state import Policy, State
from moorage.controller.step import initial_state
from moorage.server.control_loop import ControlLoop
from moorage.server.engine_metrics import EngineMetrics
from moorage.server.event_log import EventLog
from moorage.server.host_link import HostLink
from moorage.server.hosts.choice import open_host
from moorage.server.planners import Planners
from moorage.server.threads import uncancellable
from moorage.spec.change import Outcome
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import CannotRunError, Code, error
from moorage.spec.plan import Plan
from moorage.spec.routes import GatewayReport, RouteTable


def require_linux(doing: str) -> None:
    if sys.platform != "linux":
        raise CannotRunError(error(Code.ENGINE_MISSING, f"{doing} needs Linux; plan, check and export work here"))


def new_policy(
    rehearse: Cluster | None, *, gateways: tuple[str, ...] = (), allow_partial: bool = False, retries: bool = True
) -> Policy:
    return Policy(secrets.token_hex(32), gateways, allow_partial, usable_ram() if rehearse else None, retries)


class Control:
    """Its methods are for any thread. Call `start`, then `launch`, and in any case `close`."""

    def __init__(self, config: Config, policy: Policy, event_log: EventLog, planners: Planners | None = None) -> None:
        self.loop = ControlLoop(initial_state(config, policy), event_log.record)
        self.planners = planners or Planners()
        self.metrics = EngineMetrics()
        self.first_plan: Future[Plan] = uncancellable()
        """Done once the first revision is active. It never is if that was refused."""
        self._event_log = event_log
        self._link: HostLink | None = None
        self._jobs: dict[int, Future[Result | str]] = {}
        self._hosting: ExitStack | None = ExitStack()
        self._hosting_lock = threading.Lock()

    @property
    def link(self) -> HostLink:
        """From `launch` on. No effect needs it earlier, since the state has no node."""
        assert self._link
        return self._link

    def start(
        self,
        publish: Callable[[RouteTable], None] = lambda _: None,
        on_commit: Callable[[State], None] = lambda _: None,
    ) -> None:
        """Both are called on the loop's thread, and must not block."""
        self.planners.warm()
        self.loop.start(partial(self._run, publish), on_commit)

    def launch(
        self, revision: Revision, ray: str | None, wait_for_nodes: int | None, rehearse: Cluster | None
    ) -> Future[Outcome]:
        """Blocks until the host is open and the first revision submitted. Its answer comes when its replicas settle."""
        with ExitStack() as opened:
            host = opened.enter_context(
                open_host(ray, wait_for_nodes, rehearse, partial(self._event_log.record, "ray"))
            )
            with self._hosting_lock:
                if self._hosting is None:
                    raise CannotRunError(STOPPED)
                self._hosting.push(opened.pop_all())
        self._link = HostLink(host, self.loop, self._event_log, self.metrics)
        self._link.survey_for(revision)
        return self.loop.ask(events.Submitted, revision)

    def take_report(self, report: GatewayReport) -> None:
        self.loop.send(events.GatewayReported, report)
        if self._link:
            self._link.host.share(report.endpoints)

    def close(self) -> None:
        """Ends every job and engine at once. To drain first, send `ShutdownRequested` and wait for `loop.exited`."""
        self.loop.close()
        self.planners.close()
        with self._hosting_lock:
            hosting, self._hosting = self._hosting, None
        if hosting:
            hosting.close()

    def _run(self, publish: Callable[[RouteTable], None], effect: effects.Effect) -> None:
        match effect:
            case effects.AssignNode():
                self.link.host.assign(effect.node, effect.session, effect.spec)
            case effects.PublishRoutes():
                publish(effect.table)
            case effects.HoldLeases():
                self.link.lease_soon(effect.gpus)
            case effects.SurveyNodes():
                self.link.survey_soon()
            case effects.RunJob():
                future = self._jobs[effect.id] = self.planners.run(effect.job)
                future.add_done_callback(partial(self._end_job, effect.id))
            case effects.CancelJob():
                if job := self._jobs.get(effect.id):
                    job.cancel()
            case effects.Record():
                self._event_log.record(effect.subject, effect.text)
            case effects.ShowPlan():
                self.first_plan.set_result(effect.plan)
                self._ask_engines_meanwhile(effect.plan)

    def _end_job(self, id_: int, future: Future[Result | str]) -> None:
        del self._jobs[id_]
        if future.cancelled():
            return
        if isinstance(result := future.result(), str):
            self.loop.send(events.PlanFailed, id_, result)
        else:
            self.loop.send(events.Planned, id_, result)

    def _ask_engines_meanwhile(self, plan: Plan) -> None:
        in_use = {replica.engine for replica in (*plan.replicas, *plan.on_demand)}
        installed = (each for node in plan.cluster.nodes for each in (node.installations or {}).items())
        if any(name in in_use and installation.is_unasked for name, installation in installed):
            self.link.host.ask_meanwhile(self.loop.state.active.config)
