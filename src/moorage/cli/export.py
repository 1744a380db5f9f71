"""Print the plan as Kubernetes manifests, a Compose file or a Ray Serve file."""

import argparse
import sys

from moorage.cli import options
from moorage.cli.output import EXIT_CANNOT_RUN, EXIT_RUNS, add_json_flag, answer, show
from moorage.views.findings import findings_view


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="lws|compose|ray-serve", help="the platform; lws is Kubernetes")
    parser.add_argument("file", metavar="FILE", help="a moorage.yaml")
    options.add_hardware_flags(parser)
    options.add_engine_version_flag(parser)
    parser.add_argument("--image", help="container image (default: vllm/vllm-openai, tagged with the release)")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    from moorage.app.exporting import export

    config, cluster = options.config_in(args.file), options.cluster_from(args)
    result = export(config, args.target, cluster, engine_version=args.engine_version, image=args.image)
    view = findings_view(result.findings)
    if args.json:
        return answer(result, lambda: view, as_json=True)
    # YAML is UTF-8 whatever the terminal's encoding is, and a script's lines must not end in CRLF.
    sys.stdout.buffer.write(result.text.encode())
    sys.stdout.buffer.flush()
    if result.findings:
        show(view, stderr=True)
    return EXIT_RUNS if result.text else EXIT_CANNOT_RUN
