"""Changing the config of a running server: refuse it whole, or roll it out and roll it back if it fails."""

import asyncio
from collections.abc import Set
from dataclasses import replace

from moorage.runtime.controller import Controller
from moorage.runtime.decisions.instance import Phase
from moorage.runtime.decisions.rollout import changes_between, roll_out
from moorage.runtime.heartbeat import BEAT_SECONDS
from moorage.runtime.intent import Deployment, Intent
from moorage.runtime.reporting import failure_of
from moorage.runtime.threads import off_the_loop
from moorage.spec.change import Outcome
from moorage.spec.findings import CannotRunError, Code, Finding, Verdict, error

FAILURES_BEFORE_ROLLBACK = 2
"""One failure may be bad luck, such as a port taken in between."""


async def apply(controller: Controller, new: Deployment, *, dry_run: bool, allow_restarts: bool) -> Outcome:
    async with controller.planning:
        await controller.roster.survey(new.config)
        old = controller.intent
        problems, running = (controller.problem(), controller.problem(new)), list(old.assignments.values())
        rollout = await off_the_loop(lambda: roll_out(*problems, running, old.lengths))
        changes = tuple(changes_between(old.deployment.config, new.config))
        outcome = Outcome(rollout.findings, changes, tuple(replica.name for replica in rollout.restarts))
        if outcome.restarts and not allow_restarts:
            return _with(outcome, _needs_restarts(outcome.restarts))
        if outcome.verdict is Verdict.FAILS or dry_run:
            return outcome
        intent = Intent(new).with_replicas(controller.roster.cluster, rollout.kept, rollout.added)
        try:
            await controller.pursue(intent.as_planned(rollout.on_demand, rollout.findings))
        except CannotRunError as refusal:
            return _with(outcome, *refusal.findings)
        controller.fleet.retry_failed()

    touched = {replica.model for replica in rollout.added}
    failure = await _until_settled(controller, touched, old)
    if controller.winding_down_since:
        return _with(outcome, error(Code.SERVER_UNREACHABLE, "the server was stopped before the change was complete"))
    if failure is None:
        return replace(outcome, applied=True)
    rolled_back = replace(failure, message=f"{failure.message}\nThe earlier config is in force again.")
    return _with(outcome, rolled_back, *await _roll_back(controller, old))


async def _roll_back(controller: Controller, old: Intent) -> list[Finding]:
    async with controller.planning:
        tried = controller.intent
        try:
            await controller.pursue(old)
        except CannotRunError:
            # Another job has taken cards that we gave back. What has lost its place is planned again.
            staying = {id_: each for id_, each in old.assignments.items() if id_ in tried.assignments}
            controller.adopt(replace(old, assignments=staying))
    touched = {each.replica.model for id_, each in old.assignments.items() if id_ not in tried.assignments}
    failure = await _until_settled(controller, touched, tried)
    return [failure] if failure else []


async def _until_settled(controller: Controller, models: Set[str], before: Intent) -> Finding | None:
    """Until these models' new replicas are ready and the old ones gone, or one has failed."""
    while True:
        wanted = controller.intent.assignments
        new = {id_ for id_, each in wanted.items() if each.replica.model in models} - before.assignments.keys()
        coming = [
            each for id_, each in controller.fleet.instances.items() if id_ in new and each.phase is not Phase.READY
        ]
        for instance in coming:
            if instance.failed_starts + instance.crashes >= FAILURES_BEFORE_ROLLBACK:
                return failure_of(instance, controller.intent.deployment.config)
        if not coming and controller.fleet.instances.keys().isdisjoint(before.assignments.keys() - wanted.keys()):
            return None
        await asyncio.sleep(BEAT_SECONDS / 2)


def _needs_restarts(names: tuple[str, ...]) -> Finding:
    message = f"there is no room to start the new replicas first, so {', '.join(names)} would have to stop"
    detail = "Requests to a model with no other replica wait while it restarts."
    advice = ("pass --allow-restarts", "for later changes, set spare: keep, which leaves room beside the caches")
    return error(Code.RESTARTS_NEEDED, f"{message}\n{detail}", *advice)


def _with(outcome: Outcome, *findings: Finding) -> Outcome:
    return replace(outcome, findings=(*findings, *outcome.findings))
