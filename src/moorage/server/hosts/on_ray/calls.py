"""Waiting for nodes' answers. Ray takes 14 s to report a killed node, and over a minute for a frozen one."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from moorage.agent.agent import SyncReply, SyncRequest
from moorage.server.hosts.link import BEAT_SECONDS, NodeLostError
from moorage.server.hosts.on_ray.members import Member
from moorage.spec.tracebacks import described

LOST_AFTER_SECONDS = 7


def sync(member: Member, request: SyncRequest) -> SyncReply:
    """Our own check that a node is alive."""
    answer = member.agent.sync.remote(request)
    # Counted in beats and not by the clock, so that a pause of our own loses no node.
    for _ in range(int(LOST_AFTER_SECONDS / BEAT_SECONDS)):
        if member.given_up.is_set():
            break
        try:
            reply: SyncReply = ray.get(answer, timeout=BEAT_SECONDS)
        except ray.exceptions.GetTimeoutError:
            continue
        except ray.exceptions.RayTaskError as cause:
            raise NodeLostError(f"its agent met an unexpected error, {described(cause.cause)}") from cause
        except ray.exceptions.RayError as cause:
            raise NodeLostError("its agent has ended") from cause
        return reply
    raise NodeLostError(f"it has not answered for {LOST_AFTER_SECONDS} s")


def answers(asked: Mapping[Member, "ray.ObjectRef[Any]"], seconds: float) -> Iterator[tuple[Member, Any]]:
    """Each member's answer, or the exception in its place. One that is given up meanwhile is left out."""
    deadline = time.monotonic() + seconds
    for member, answer in asked.items():
        while not member.given_up.is_set():
            try:
                result = ray.get(answer, timeout=BEAT_SECONDS)
            except ray.exceptions.RayError as cause:
                if isinstance(cause, ray.exceptions.GetTimeoutError) and time.monotonic() < deadline:
                    continue
                result = cause
            yield member, result
            break
