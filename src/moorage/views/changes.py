"""What `moorage apply` prints: the difference, and then how it ended."""

from rich.console import Group, RenderableType
from rich.text import Text

from moorage.spec.change import Change, ChangeKind, Outcome
from moorage.spec.findings import Verdict
from moorage.views.findings import findings_view, printable

_MARKS = {
    ChangeKind.ADDED: ("+", "green", "added"),
    ChangeKind.REMOVED: ("-", "red", "drained and removed"),
    ChangeKind.REPLACED: ("~", "yellow", "new replicas"),
    ChangeKind.UPDATED: ("=", "cyan", "updated in place"),
}


def changes_view(outcome: Outcome) -> RenderableType:
    lines = [_change_line(change) for change in outcome.changes]
    if outcome.restarts:
        lines.append(
            Text(f"! stopped before their successors start: {printable(', '.join(outcome.restarts))}", "yellow")
        )
    return Group(*lines) if lines or outcome.verdict is Verdict.FAILS else Text("No difference.")


def preview_view(outcome: Outcome) -> RenderableType:
    return Group(changes_view(outcome), findings_view(outcome.findings), Text("Nothing was changed.", "bold"))


def outcome_view(outcome: Outcome) -> RenderableType:
    ending = Text("Applied.", "bold green") if outcome.applied else Text("Not applied.", "bold red")
    return Group(findings_view(outcome.findings), ending)


def _change_line(change: Change) -> Text:
    mark, style, meaning = _MARKS[change.kind]
    keys = f" ({', '.join(change.keys)})" if change.keys else ""
    return Text.assemble((f"{mark} {printable(change.model or 'top level')}", style), f": {meaning}{keys}")
