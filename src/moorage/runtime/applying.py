"""Changing the config of a running server: refuse it whole, or roll it out and roll it back if it fails."""

import asyncio
from collections.abc import Collection
from dataclasses import replace

from moorage.runtime.controller import Controller
from moorage.runtime.decisions.instance import Phase
from moorage.runtime.decisions.rollout import changes_between, roll_out
from moorage.runtime.deployment import Deployment
from moorage.runtime.heartbeat import BEAT_SECONDS
from moorage.runtime.reporting import failure_of
from moorage.runtime.threads import off_the_loop
from moorage.spec.change import Outcome
from moorage.spec.findings import CannotRunError, Code, Finding, Verdict, error

STARTS_BEFORE_ROLLBACK = 2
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
        controller.fleet.retry_failed()
        try:
            await controller.pursue(
                controller.intent_for(new, rollout.kept, rollout.added, rollout.on_demand, rollout.findings)
            )
        except CannotRunError as refusal:
            return _with(outcome, *refusal.findings)

    failure = await _until_settled(controller, old.assignments)
    if controller.winding_down_since:
        return _with(outcome, error(Code.SERVER_UNREACHABLE, "the server was stopped before the change was complete"))
    if failure is None:
        return replace(outcome, applied=True)
    async with controller.planning:
        tried = controller.intent
        try:
            await controller.pursue(old)
        except CannotRunError:
            # Another job has taken cards that we gave back. What has lost its place is planned again.
            controller.adopt(
                replace(
                    old, assignments={id_: each for id_, each in old.assignments.items() if id_ in tried.assignments}
                )
            )
    also = await _until_settled(controller, old.assignments.keys() & tried.assignments.keys())
    rolled_back = replace(failure, message=f"{failure.message}\nThe earlier config is in force again.")
    return _with(outcome, rolled_back, *([also] if also else []))


async def _until_settled(controller: Controller, untouched: Collection[str]) -> Finding | None:
    """Until every new replica is ready and every old one gone, or a new one has failed. Each phase has a deadline."""
    while True:
        fresh = [each for each in controller.wanted_instances() if each.assignment.id not in untouched]
        for instance in fresh:
            if instance.failed_starts + instance.crashes >= STARTS_BEFORE_ROLLBACK or instance.phase is Phase.FAILED:
                return failure_of(instance, controller.intent.deployment.config)
        leaving = controller.fleet.instances.keys() - controller.intent.assignments.keys()
        if not leaving and all(instance.phase is Phase.READY for instance in fresh):
            return None
        await asyncio.sleep(BEAT_SECONDS / 2)


def _needs_restarts(names: tuple[str, ...]) -> Finding:
    message = f"there is no room to start the new replicas first, so {', '.join(names)} would have to stop"
    detail = "Requests to a model with no other replica wait while it restarts."
    advice = ("pass --allow-restarts", "for later changes, set spare: keep, which leaves room beside the caches")
    return error(Code.RESTARTS_NEEDED, f"{message}\n{detail}", *advice)


def _with(outcome: Outcome, *findings: Finding) -> Outcome:
    return replace(outcome, findings=(*findings, *outcome.findings))
