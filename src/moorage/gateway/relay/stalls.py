"""Lets go of clients that have stopped reading, which would otherwise hold their place on an engine for ever."""

from aiohttp import web

from moorage.gateway import limits


class StalledClients:
    def __init__(self, server: web.Server) -> None:
        self._server = server
        self._unsent: dict[object, tuple[int, float]] = {}
        """For each connection with bytes that wait: how many, and since when it has been that many."""

    def drop(self, now: float) -> None:
        before, self._unsent = self._unsent, {}
        for connection in self._server.connections:
            if (transport := connection.transport) and (unsent := transport.get_write_buffer_size()):
                was, since = before.get(connection, (0, now))
                self._unsent[connection] = (unsent, since if was == unsent else now)
                if was == unsent and now - since > limits.STALLED_SECONDS:
                    transport.abort()
