"""Plan, launch and serve."""

import argparse
import queue
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from moorage.cli import options
from moorage.cli.output import EXIT_RUNS, show
from moorage.spec.cluster_file import load_cluster
from moorage.spec.plan import Plan

if TYPE_CHECKING:
    from moorage.app.service import Service
    from moorage.spec.status import Event


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_deployment_arguments(parser)
    parser.add_argument("--allow-partial", action="store_true", help="serve what fits, by priority")
    front = parser.add_argument_group("the endpoint")
    front.add_argument("--host", default="127.0.0.1", help="default: %(default)s; any other address needs keys")
    front.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    front.add_argument("--api-key-file", type=Path, metavar="FILE", help="clients' keys; or set MOORAGE_API_KEY")
    front.add_argument("--allow-unauthenticated", action="store_true", help="listen beyond loopback with no keys")
    front.add_argument("--access-log", type=Path, metavar="FILE", help="append a line of JSON for each request")
    where = parser.add_argument_group("where engines run (default: this machine)")
    where.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster's head as HOST:PORT, or auto")
    where.add_argument("--wait-for-nodes", type=int, metavar="N", help="plan once this many Ray nodes are up")
    where.add_argument("--rehearse", metavar="CLUSTER_FILE", help="plan for that cluster; run it on this CPU")


def run(args: argparse.Namespace) -> int:
    from moorage.app.service import Options, Service

    config = options.config_from(args)
    rehearse = load_cluster(args.rehearse) if args.rehearse else None
    settings = Options(
        *(args.host, args.port, args.ray, args.wait_for_nodes, rehearse, args.allow_partial),
        *(args.api_key_file, args.allow_unauthenticated, args.access_log),
    )
    # Printing stays on this thread, so that a blocked terminal cannot hold up a request.
    news: queue.SimpleQueue[Event | Plan | str] = queue.SimpleQueue()
    service = Service(config, settings, news.put)
    _handle_signals(service, news)
    _report(service, news)
    service.ended.result()
    if service.settled.done():
        service.settled.result()
    return EXIT_RUNS


def _handle_signals(service: "Service", news: "queue.SimpleQueue[Event | Plan | str]") -> None:
    def stop_at_once(*_: object) -> None:
        service.stop(at_once=True)

    def drain(*_: object) -> None:
        news.put("Finishing open requests. Press Ctrl-C again to stop at once.")
        signal.signal(signal.SIGINT, stop_at_once)
        service.stop()

    signal.signal(signal.SIGINT, drain)
    signal.signal(signal.SIGTERM, drain)
    signal.signal(signal.SIGHUP, lambda *_: service.reload())


def _report(service: "Service", news: "queue.SimpleQueue[Event | Plan | str]") -> None:
    from moorage.views.findings import findings_view
    from moorage.views.serving import news_view, welcome_view

    plan, welcomed = None, False
    while not (service.ended.done() and news.empty()):
        # Serving goes on when the terminal, or whatever read our output, has gone.
        with suppress(queue.Empty, OSError):
            item = news.get(timeout=0.05)
            plan = item if isinstance(item, Plan) else plan
            show(news_view(item), wrap=isinstance(item, Plan))
        if plan and not welcomed and news.empty() and service.settled.done() and not service.settled.exception():
            welcomed, failures = True, service.settled.result()
            if failures:
                show(findings_view(failures), stderr=True)
            failed = {finding.model for finding in failures}
            show(welcome_view(service.url, plan, failed, needs_key=service.needs_key), wrap=False)
