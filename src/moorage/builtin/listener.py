"""The server's socket: bound at once, but refusing connections until the model is loaded."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from moorage.builtin.errors import StartupError

BACKLOG = 1024


def bind(host: str, port: int) -> socket.socket:
    with _naming_the_address(host, port):
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


def listen(listener: socket.socket) -> None:
    with _naming_the_address(*listener.getsockname()[:2]):
        listener.listen(BACKLOG)


@contextmanager
def _naming_the_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(
            f"cannot listen on {host}:{port} ({error.strerror}); free the port or choose another address"
        ) from error
