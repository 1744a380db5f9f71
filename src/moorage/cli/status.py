"""Show what a running server is doing."""

import argparse

from moorage.cli.output import add_json_flag, answer


def add_url_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server's address (default: %(default)s)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url_flag(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    from moorage.app.admin_client import AdminClient
    from moorage.views.status import status_view

    status = AdminClient(args.url).status()
    return answer(status, lambda: status_view(status), as_json=args.json)
