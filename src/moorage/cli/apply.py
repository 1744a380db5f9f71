"""Change a running server to match a file, without dropping requests."""

import argparse

from moorage.cli.options import config_in
from moorage.cli.output import add_json_flag, answer, show
from moorage.cli.status import add_url_flag
from moorage.spec.findings import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the moorage.yaml that should run")
    parser.add_argument("--dry-run", action="store_true", help="show the difference and stop")
    parser.add_argument("--allow-restarts", action="store_true", help="stop replicas first where room is short")
    add_url_flag(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    from moorage.app.applying import apply
    from moorage.views.changes import changes_view, outcome_view, preview_view

    config = config_in(args.file)
    outcome = apply(config, args.url, dry_run=True, allow_restarts=args.allow_restarts)
    if args.dry_run or outcome.verdict is Verdict.FAILS:
        return answer(outcome, lambda: preview_view(outcome), as_json=args.json)
    if not args.json:
        show(changes_view(outcome))
    outcome = apply(config, args.url, dry_run=False, allow_restarts=args.allow_restarts)
    return answer(outcome, lambda: outcome_view(outcome), as_json=args.json)
