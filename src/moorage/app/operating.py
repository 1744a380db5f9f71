"""What the admin routes and SIGHUP can ask of a running server."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from moorage.app.preparing import prepare
from moorage.runtime.applying import apply
from moorage.runtime.controller import Controller
from moorage.runtime.decisions.rollout import changes_between
from moorage.runtime.journal import Journal
from moorage.runtime.reporting import model_status, pending
from moorage.runtime.routes import Routes
from moorage.runtime.threads import off_the_loop
from moorage.spec.change import ApplyRequest, Outcome
from moorage.spec.config import Config
from moorage.spec.config_file import load_config
from moorage.spec.findings import Code, Finding, Fix, Location, MoorageError, Severity, error
from moorage.spec.status import Status


class Operator:
    def __init__(self, routes: Routes, journal: Journal, own_file: Path | None) -> None:
        self.controller: Controller | None = None
        """None until there is a plan."""
        self._routes = routes
        self._journal = journal
        self._own_file = own_file
        self._one_at_a_time = asyncio.Lock()

    def status(self) -> Status:
        if self.controller:
            return self.controller.status()
        models = self._routes.models.values()
        why = f"being planned: {self._journal.events[-1].text}" if self._journal.events else "being planned"
        counts = {route.name: 0 if route.model.url else route.model.replicas.min for route in models}
        replicas = (replica for name, count in counts.items() for replica in pending(name, count, (), why))
        return Status((), tuple(model_status(route, counts[route.name]) for route in models), tuple(replicas))

    def wake(self) -> None:
        if self.controller:
            self.controller.wake()

    async def apply(self, request: dict[str, Any]) -> Outcome:
        try:
            config, options = ApplyRequest.read(request)
        except MoorageError as invalid:
            return Outcome(invalid.findings)
        return await self._apply(config, dry_run=options.dry_run, allow_restarts=options.allow_restarts)

    async def apply_own_file(self) -> None:
        """With nobody to answer, the outcome goes to the journal."""
        if (file := self._own_file) is None:
            return
        try:
            outcome = await self._apply(
                await off_the_loop(lambda: load_config(file)), dry_run=False, allow_restarts=False
            )
        except MoorageError as invalid:
            outcome = Outcome(invalid.findings)
        if not outcome.applied:
            self._journal.record("config", f"{file} was not applied: {MoorageError(*outcome.findings)}")

    async def _apply(self, config: Config, *, dry_run: bool, allow_restarts: bool) -> Outcome:
        async with self._one_at_a_time:
            if self.controller is None or self.controller.winding_down_since:
                return Outcome((error(Code.SERVER_UNREACHABLE, "the server is starting or stopping", "try again"),))
            running = self.controller.intent.deployment
            try:
                deployment = await off_the_loop(lambda: prepare(config, running))
            except MoorageError as unreadable:
                return Outcome(unreadable.findings)
            outcome = await apply(self.controller, deployment, dry_run=dry_run, allow_restarts=allow_restarts)
            if not outcome.applied:
                return outcome
            described = ", ".join(f"{change.model or 'top level'} {change.kind}" for change in outcome.changes)
            self._journal.record("config", f"applied: {described or 'no change'}")
            return replace(outcome, findings=(*outcome.findings, *await off_the_loop(lambda: self._drift(config))))

    def _drift(self, running: Config) -> list[Finding]:
        if self._own_file is None:
            return []
        try:
            if not any(changes_between(load_config(self._own_file), running)):
                return []
            problem = "differs from what now runs"
        except MoorageError:
            problem = "can no longer be read"
        message = f"the server's own file {problem}\nA restart, or SIGHUP, goes back to that file."
        fixes = (Fix(f"save the applied config as {self._own_file}"),)
        return [
            Finding(Code.CONFIG_FILE_DIFFERS, Severity.WARNING, message, None, Location(str(self._own_file)), fixes)
        ]
