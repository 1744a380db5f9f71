"""What is known about each assignment as it runs, and how a move changes that."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from moorage.engines.causes import Cause
from moorage.runtime.assignment import Assignment


class Phase(Enum):
    """A replica goes down this list. After a fault it goes from STOPPING to RESTING or FAILED, and round again."""

    DOWNLOADING = auto()
    WAITING = auto()
    """For room on its cards, or for its turn."""
    STARTING = auto()
    READY = auto()
    DRAINING = auto()
    STOPPING = auto()
    RESTING = auto()
    FAILED = auto()
    GONE = auto()


HOLDS_MEMORY = frozenset({Phase.STARTING, Phase.READY, Phase.DRAINING, Phase.STOPPING})


@dataclass(frozen=True)
class Instance:
    assignment: Assignment
    phase: Phase
    since: float
    reason: str | None = None

    # Seen during this phase
    done: bool = False
    """Its work has ended: the files are there, the engine has generated, or every process is gone."""
    fault: Cause | None = None
    ongoing: int = 0

    # Its history
    last_fault: Cause | None = None
    failed_starts: int = 0
    """In a row."""
    crashes: int = 0
    """In a row, each soon after it became ready."""
    restarts: int = 0
    has_served: bool = False
    start_seconds: float = 0


@dataclass(frozen=True)
class Move:
    """The one kind of action: an instance enters a phase, and the controller does that phase's work."""

    id: str
    to: Phase
    reason: str | None = None
    fault: Cause | None = None


STEADY_AFTER_SECONDS = 30
"""A crash after serving this long starts a new count."""


def after(instance: Instance, move: Move, now: float) -> Instance:
    if move.to is instance.phase:
        return replace(instance, reason=move.reason)
    moved = replace(instance, phase=move.to, since=now, reason=move.reason, done=False, fault=None)
    if move.fault and instance.phase is Phase.READY:
        earlier = instance.crashes if now - instance.since < STEADY_AFTER_SECONDS else 0
        return replace(moved, last_fault=move.fault, crashes=earlier + 1)
    if move.fault:
        return replace(moved, last_fault=move.fault, failed_starts=instance.failed_starts + 1)
    if move.to is Phase.READY and instance.phase is Phase.STARTING:
        return replace(moved, failed_starts=0, has_served=True, start_seconds=now - instance.since)
    return replace(moved, restarts=instance.restarts + (instance.phase in (Phase.RESTING, Phase.FAILED)))
