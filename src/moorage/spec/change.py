"""What `apply` sends, and what it answers."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from moorage.spec.config import Config
from moorage.spec.config_file import name_problems
from moorage.spec.document import Document, Origin
from moorage.spec.findings import Report
from moorage.spec.schema import Section, validate


class ChangeKind(StrEnum):
    ADDED = "added"
    REMOVED = "removed"
    REPLACED = "replaced"
    """Its replicas get new processes."""
    UPDATED = "updated"
    """Its processes stay."""


@dataclass(frozen=True)
class Change:
    model: str | None
    """None for the keys at the top of the file."""
    kind: ChangeKind
    keys: tuple[str, ...] = ()
    """Names only: a value may be a secret."""


@dataclass(frozen=True)
class Outcome(Report):
    changes: tuple[Change, ...] = ()
    restarts: tuple[str, ...] = ()
    """The replicas that must stop before their successors can start."""
    applied: bool = False


class ApplyRequest(Section):
    """A config on its way to a server, with variables and paths resolved, and lines kept for the findings."""

    config: dict[str, Any]
    file: str | None = None
    lines: tuple[tuple[tuple[str | int, ...], int], ...] = ()
    dry_run: bool = False
    allow_restarts: bool = False

    @classmethod
    def write(cls, config: Config, *, dry_run: bool, allow_restarts: bool) -> dict[str, Any]:
        return {
            "config": config.model_dump(mode="json", exclude_unset=True),
            "file": config.origin.file,
            "lines": list(config.origin.lines.items()),
            "dry_run": dry_run,
            "allow_restarts": allow_restarts,
        }

    @classmethod
    def read(cls, body: dict[str, Any]) -> tuple[Config, Self]:
        request = validate(cls, Document(body))
        origin = Origin(request.file, dict(request.lines))
        problems = tuple(name_problems(request.config, origin))
        return Config.from_document(Document(request.config, origin, problems)), request
