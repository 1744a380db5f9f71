"""Print another tool's deployment as a moorage.yaml."""

import argparse
import json

from moorage.cli.check import add_folder_flag, folders_from
from moorage.cli.output import EXIT_RUNS, add_json_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE... [options]\n       %(prog)s [options] -- COMMAND"
    summary = "scripts, manifests and the like; or a command, after --"
    parser.add_argument("targets", nargs="+", metavar="FILE", help=summary)
    add_folder_flag(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    from moorage.app.importing import import_deployment

    imported = import_deployment(args.targets, folders_from(args))
    print(json.dumps(imported.to_dict(), indent=2) if args.json else imported.text.rstrip("\n"))
    return EXIT_RUNS
