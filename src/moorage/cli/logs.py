"""Print the recent output of a model's engines."""

import argparse
import time

from moorage.cli.output import EXIT_RUNS
from moorage.cli.status import add_url_flag
from moorage.views.findings import printable

FOLLOW_SECONDS = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="its name in moorage.yaml")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing new lines")
    parser.add_argument("-n", "--lines", type=_count, default=200, metavar="N", help="how many (default: %(default)s)")
    add_url_flag(parser)


def run(args: argparse.Namespace) -> int:
    from moorage.app.admin_client import AdminClient

    client = AdminClient(args.url)
    page = client.logs(args.model, lines=args.lines)
    while True:
        for line in page.lines:
            print(printable(f"{line.replica} {line.node} | {line.text}"), flush=True)
        if not args.follow:
            return EXIT_RUNS
        time.sleep(FOLLOW_SECONDS)
        page = client.logs(args.model, after=page.last)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)
