"""Ports for a node's engines."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


class Ports:
    def __init__(self, address: str) -> None:
        self._address = address
        self._reserved: set[int] = set()

    @contextmanager
    def reserved(self) -> Iterator[int]:
        """An engine takes a while to bind its port, so one that we have handed out is not free either."""
        while (port := self._unbound()) in self._reserved:
            pass
        self._reserved.add(port)
        try:
            yield port
        finally:
            self._reserved.remove(port)

    def _unbound(self) -> int:
        with socket.create_server((self._address, 0)) as probe:
            return int(probe.getsockname()[1])
