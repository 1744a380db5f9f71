"""Joining a Ray cluster within a deadline, or saying why not."""

import logging
import socket
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import ray

from moorage.server.threads import in_background
from moorage.spec.findings import CannotRunError, Code, InputError, error
from moorage.spec.units import format_duration

DEFAULT_PORT = 6379
KNOCK_SECONDS = 5
JOIN_SECONDS = 45
WAIT_FOR_NODES_SECONDS = 600

_SAME_TOKEN = "set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN as the cluster has them"
_ON_A_NODE = "run Moorage on one of the cluster's nodes, such as the head"


def connect(address: str) -> None:
    """`address` is the head's HOST:PORT, or `auto` for the cluster that this machine is part of."""
    if address != "auto":
        host, port = _parse(address)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            socket.create_connection((host, port), KNOCK_SECONDS).close()
        except OSError as cause:
            problem = f"nothing answers at {address} ({cause.strerror or cause})"
            raise _unreachable(problem, "give the address that `ray start --head` printed") from cause
    joining = in_background(lambda: ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL))
    try:
        joining.result(JOIN_SECONDS)
    except ray.exceptions.AuthenticationError as cause:
        raise _unreachable(f"the Ray cluster at {address} refused our token", _SAME_TOKEN) from cause
    except (ConnectionError, TimeoutError) as cause:
        if address == "auto" and "Could not find any running Ray" in str(cause):
            raise _unreachable("no Ray cluster runs on this machine", "start one, or give its address") from cause
        # Ray reports a wrong token, and a machine with no raylet, as plain connection errors.
        raise _unreachable(f"Ray's head at {address} did not let us in", _SAME_TOKEN, _ON_A_NODE) from cause
    except RuntimeError as cause:
        advice = "install the cluster's releases of Python and Ray here"
        raise CannotRunError(error(Code.NODE_MISMATCH, f"Ray refused this machine\n{cause}", advice)) from cause


def wait_for_nodes(count: int, tell: Callable[[str], None]) -> None:
    deadline, told = time.monotonic() + WAIT_FOR_NODES_SECONDS, None
    while (alive := sum(node["Alive"] for node in ray.nodes())) < count:
        if time.monotonic() > deadline:
            message = f"only {alive} of {count} nodes joined Ray within {format_duration(WAIT_FOR_NODES_SECONDS)}"
            raise _unreachable(message, "see `ray status`, and the logs of the missing nodes")
        if alive != told:
            tell(f"{alive} of {count} nodes have joined; waiting up to {format_duration(WAIT_FOR_NODES_SECONDS)}")
            told = alive
        time.sleep(1)


def _parse(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and not parts.path:
            return parts.hostname, parts.port or DEFAULT_PORT
    except ValueError:
        pass  # Worded below, with the other malformed addresses.
    message = f"expected Ray's head as HOST:PORT or auto, not {address!r}"
    raise InputError(error(Code.INVALID_INPUT, message, f"a ray:// or http:// address will not do; {_ON_A_NODE}"))


def _unreachable(message: str, *advice: str) -> CannotRunError:
    return CannotRunError(error(Code.RAY_UNREACHABLE, message, *advice))
