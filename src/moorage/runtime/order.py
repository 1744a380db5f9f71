"""What the controller asks a node to run, and the process environment that it comes to."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from moorage.engines.builtin import builtin_command
from moorage.engines.site import Command, Group, Site
from moorage.engines.vllm import vllm_command
from moorage.runtime.assignment import Assignment, Part
from moorage.runtime.sources import Source

_OUR_SECRETS = ("MOORAGE_API_KEY", "MOORAGE_ADMIN_TOKEN", "RAY_AUTH_TOKEN")
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "PYTHONUNBUFFERED": "1",
}
_SECRET_WORDS = ("TOKEN", "KEY", "SECRET", "PASSWORD", "CREDENTIAL")
SHORTEST_SECRET = 8
"""Blanking a shorter value, such as the 1 of TOKENIZERS_PARALLELISM, would only garble the log."""


@dataclass(frozen=True)
class Order:
    """One node's part of one run of a replica."""

    assignment: Assignment
    part: Part
    port: int
    group: Group | None
    key: str = field(repr=False)


@dataclass(frozen=True)
class Surroundings:
    """What the node itself adds."""

    address: str
    interface: str | None
    environment: Mapping[str, str] = field(repr=False)
    folder_of: Callable[[Source], str | None]
    chat_template_file: str | None


def command_for(order: Order, node: Surroundings) -> Command:
    assignment, part = order.assignment, order.part
    replica, model, sources = assignment.stand_in or assignment.replica, assignment.model, assignment.sources
    on_vllm = replica.engine == "vllm"
    site = Site(
        program=assignment.vllm_program if on_vllm else sys.executable,
        model=str(node.folder_of(sources.model)),
        host=node.address,
        port=order.port,
        tokenizer=node.folder_of(sources.tokenizer) if sources.tokenizer else None,
        adapters={name: str(node.folder_of(source)) for name, source in sources.adapters},
        chat_template=node.chat_template_file,
        gpus=part.gpus,
        group=order.group,
        key=order.key,
    )
    command = (vllm_command if on_vllm else builtin_command)(replica, model, site)
    env = {
        # Gloo would listen where the hostname resolves to, which is often an address that peers cannot reach.
        **({"GLOO_SOCKET_IFNAME": node.interface} if node.interface else {}),
        **{name: value for name, value in node.environment.items() if name not in _OUR_SECRETS},
        **_QUIET,
        # Every file is here already. Only a model's own code may have to fetch more.
        **({} if model.trust_remote_code else {"HF_HUB_OFFLINE": "1"}),
        **({"OMP_NUM_THREADS": str(part.cpu_threads)} if part.cpu_threads else {}),
        **command.env,
        **part.env,
        **model.env,
    }
    return Command(command.argv, env)


def secrets_in(env: Mapping[str, str]) -> list[str]:
    """The values to blank out of an engine's log, longest first."""
    named = {value for name, value in env.items() if any(word in name.upper() for word in _SECRET_WORDS)}
    return sorted((value for value in named if len(value) >= SHORTEST_SECRET), key=len, reverse=True)
