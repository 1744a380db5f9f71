"""The gateway's socket."""

import errno
import os
import socket

from moorage.spec.findings import CannotRunError, Code, error

BACKLOG = 4096
OPEN_FILES = 65_536

_WAYS_OUT = {
    errno.EADDRINUSE: "stop what is listening there, or choose another with --port",
    errno.EACCES: "choose a port from 1024 up with --port",
}


def listen(host: str, port: int) -> socket.socket:
    """Connections wait in the socket until the gateway starts."""
    if not 0 <= port <= 65535:
        raise CannotRunError(error(Code.PORT_UNAVAILABLE, f"there is no port {port}", "choose one up to 65535"))
    try:
        # IPv4 first: `localhost` is then the 127.0.0.1 that every client tries.
        found = socket.getaddrinfo(host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as cause:
        number = getattr(cause, "errno", None) or 0
        reason = os.strerror(number).lower() if number > 0 else "no such address"
        way_out = _WAYS_OUT.get(number, "give an address of this machine with --host, such as 127.0.0.1")
        message = f"cannot listen on {host}, port {port}: {reason}"
        raise CannotRunError(error(Code.PORT_UNAVAILABLE, message, way_out)) from cause


def allow_many_connections() -> None:
    """A stream takes two descriptors, and the usual soft limit is 1,024."""
    import resource  # Only serving needs Linux.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
