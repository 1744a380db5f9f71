"""Plan, launch and serve."""

import argparse
import signal
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moorage.cli import options
from moorage.cli.output import EXIT_RUNS
from moorage.cli.printer import Printer

if TYPE_CHECKING:
    from moorage.server.service import Service

SIGNAL_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_deployment_arguments(parser)
    parser.add_argument("--allow-partial", action="store_true", help="serve what fits, by priority")
    front = parser.add_argument_group("the endpoint")
    front.add_argument("--host", default="127.0.0.1", help="default: %(default)s; any other address needs keys")
    front.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    front.add_argument("--api-key-file", type=Path, metavar="FILE", help="clients' keys; or set MOORAGE_API_KEY")
    front.add_argument("--allow-unauthenticated", action="store_true", help="listen beyond loopback with no keys")
    front.add_argument("--access-log", type=Path, metavar="FILE", help="append a line of JSON for each request")
    options.add_host_flags(parser)


def run(args: argparse.Namespace) -> int:
    from moorage.server.planners import Planners

    config = options.config_from(args)
    rehearse = options.rehearsed_cluster(args)
    planners = Planners()
    planners.warm()  # Its imports then run beside the server's own.
    from moorage.server.service import Options, Service

    settings = Options(
        *(args.host, args.port, args.ray, args.wait_for_nodes, rehearse, args.allow_partial),
        *(args.api_key_file, args.allow_unauthenticated, args.access_log),
        waits_for_hub=True,
    )
    with closing(Printer()) as printer:
        service = Service(config, settings, printer.tell, planners)
        _handle_signals(service, printer)
        _wait_for(service.settled, service.ended)
        if service.settled.done() and not service.settled.exception():
            _welcome(service, printer)
        _wait_for(service.ended)
    service.ended.result()
    if service.settled.done():
        service.settled.result()
    return EXIT_RUNS


def _handle_signals(service: "Service", printer: Printer) -> None:
    def stop_at_once(*_: object) -> None:
        service.stop(at_once=True)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGINT, stop_at_once)
        printer.tell("Finishing open requests. Press Ctrl-C again to stop at once.")
        service.stop()

    signal.signal(signal.SIGINT, drain)
    signal.signal(signal.SIGTERM, drain)
    signal.signal(signal.SIGHUP, lambda *_: service.reload())


def _wait_for(*any_of: "Future[Any]") -> None:
    """In short spells, since a signal that the kernel gave to another thread does not wake this one."""
    while not wait(any_of, SIGNAL_SECONDS, FIRST_COMPLETED).done:
        pass


def _welcome(service: "Service", printer: Printer) -> None:
    from moorage.views.findings import findings_view
    from moorage.views.serving import welcome_view

    plan, failures = service.settled.result()
    if failures:
        printer.show(lambda: findings_view(failures), stderr=True)
    failed = {finding.model for finding in failures}
    printer.show(lambda: welcome_view(service.url, plan, failed, needs_key=service.needs_key), wrap=False)
