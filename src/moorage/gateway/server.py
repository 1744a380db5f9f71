"""The gateway: its routes, and its life from start to close."""

import asyncio
import logging
import socket
import time
from contextlib import AsyncExitStack
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from moorage.gateway import limits
from moorage.gateway.access import Access
from moorage.gateway.access_log import AccessLog
from moorage.gateway.admin import Admin, Operator
from moorage.gateway.bodies import BodyReader
from moorage.gateway.dashboard import Dashboard
from moorage.gateway.dispatch import Dispatcher, shutting_down
from moorage.gateway.engines import Engines
from moorage.gateway.errors import json_response, try_later
from moorage.gateway.exchange import Exchange
from moorage.gateway.front import Door, Front
from moorage.gateway.guard import Needs
from moorage.gateway.inference import MODELS, Inference
from moorage.gateway.listener import BACKLOG, allow_many_connections, listen
from moorage.gateway.metrics import Metrics
from moorage.gateway.paths import INFERENCE_PATHS
from moorage.gateway.stalls import StalledClients
from moorage.gateway.tally import Tallies
from moorage.gateway.token_file import ADMIN_TOKEN_VARIABLE, token_path, write_token
from moorage.gateway.traffic import SAMPLE_SECONDS, Traffic
from moorage.runtime.journal import Journal
from moorage.runtime.routes import Routes
from moorage.spec.findings import Finding, InputError

__all__ = ["Gateway", "Operator", "listen"]

CLOSING_SECONDS = 0.5
"""Whoever closes the gateway has already waited for its requests."""


class Gateway:
    def __init__(
        self, routes: Routes, journal: Journal, operator: Operator, access: Access, *, access_log: Path | None = None
    ) -> None:
        self._routes, self._journal, self._access = routes, journal, access
        self._bodies = BodyReader()
        self._tallies = Tallies(routes)
        self._dispatcher = Dispatcher(routes, operator.wake)
        self._traffic = Traffic(routes, self._tallies)
        self._metrics = Metrics(routes, self._tallies, operator.status)
        self._admin = Admin(routes, journal, operator, self._bodies, self._traffic)
        self._access_log = access_log
        self._on_close = AsyncExitStack()
        self.doors: dict[str, Door] = {}

    async def start(self, sock: socket.socket) -> None:
        on_end = [self._bodies.release, self._tallies.count]
        if self._access_log:
            access_log = AccessLog(self._access_log)
            self._on_close.callback(access_log.close)
            on_end.append(access_log.write)
        allow_many_connections()
        engines = Engines()
        self._on_close.push_async_callback(engines.close)
        self._on_close.push_async_callback(self._admin.close)
        for listener in (engines.abort_lost, self._dispatcher.reconsider):
            self._routes.listeners.append(listener)
            self._on_close.callback(self._routes.listeners.remove, listener)
        self.doors = self._doors(Inference(self._routes, self._bodies, self._dispatcher, engines, self._tallies))
        # Cancelling the handler of a client that left is what closes its request to the engine.
        server = web.Server(
            Front(self.doors, self._access, on_end).handle,
            handler_cancellation=True,
            keepalive_timeout=limits.IDLE_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=_protocol_logger(),
        )
        self._keep_token(sock.getsockname()[1])
        self._tell_of_unknown_models()
        runner = web.ServerRunner(server, shutdown_timeout=CLOSING_SECONDS)
        await runner.setup()
        self._on_close.push_async_callback(runner.cleanup)
        await web.SockSite(runner, sock, backlog=BACKLOG).start()
        self._on_close.callback(asyncio.create_task(self._keep_house(StalledClients(server))).cancel)

    def stop_admitting(self) -> None:
        self._dispatcher.admitting = False
        self._dispatcher.reconsider()

    def reload_keys(self) -> tuple[Finding, ...]:
        """Returns what is wrong with the key file, if anything, and then the old keys stay."""
        try:
            self._access.reload()
        except InputError as invalid:
            return invalid.findings
        if self._access.key_file:
            self._journal.record("keys", f"read again from {self._access.key_file}")
            self._tell_of_unknown_models()
        return ()

    async def close(self) -> None:
        self.stop_admitting()
        await self._on_close.aclose()

    def _doors(self, inference: Inference) -> dict[str, Door]:
        return {
            "/": Door("GET", Needs.NOTHING, Dashboard().page),
            "/health": Door("GET", Needs.NOTHING, self._health),
            "/ready": Door("GET", Needs.NOTHING, self._ready),
            "/metrics": Door("GET", Needs.KEY, self._metrics.page),
            MODELS: Door("GET", Needs.KEY, inference.list_models),
            f"{MODELS}/*": Door("GET", Needs.KEY, inference.get_model),
            **dict.fromkeys(INFERENCE_PATHS, Door("POST", Needs.KEY, inference.forward)),
            "/admin/v1/status": Door("GET", Needs.ADMIN_TOKEN, self._admin.status),
            "/admin/v1/overview": Door("GET", Needs.ADMIN_TOKEN, self._admin.overview),
            "/admin/v1/logs": Door("GET", Needs.ADMIN_TOKEN, self._admin.logs),
            "/admin/v1/apply": Door("POST", Needs.ADMIN_TOKEN, self._admin.apply),
        }

    async def _health(self, exchange: Exchange) -> web.Response:
        return json_response({"status": "ok"})

    async def _ready(self, exchange: Exchange) -> web.Response:
        """Open to anyone, so it names no model."""
        if not self._dispatcher.admitting:
            return shutting_down().response()
        if self._routes.missing():
            return try_later(503, "not_ready", "Not every model is up. `moorage status` says why.").response()
        return json_response({"status": "ready"})

    async def _keep_house(self, stalled: StalledClients) -> None:
        while True:
            self._traffic.sample(time.monotonic())
            stalled.drop(time.monotonic())
            await asyncio.sleep(SAMPLE_SECONDS)

    def _tell_of_unknown_models(self) -> None:
        """It is no error, since a later `apply` may add the model. More often it is a slip."""
        for client in self._access.clients:
            if unknown := sorted((client.models or set()) - self._routes.by_name.keys()):
                self._journal.record("keys", f"{client.name} lists models that are not served: {', '.join(unknown)}")

    def _keep_token(self, port: int) -> None:
        if not self._access.token_is_generated:
            return
        path = token_path(port)
        try:
            write_token(path, self._access.admin_token)
        except OSError as cause:
            advice = f"set {ADMIN_TOKEN_VARIABLE} to use status, logs, apply and the dashboard"
            self._journal.record("gateway", f"cannot keep the admin token in {path} ({cause.strerror}); {advice}")
        else:
            self._on_close.callback(path.unlink, missing_ok=True)


def _protocol_logger() -> logging.Logger:
    """aiohttp would log each malformed request with the line at fault, which may hold a key."""
    logger = logging.getLogger(f"{__name__}.protocol")
    logger.filters = [lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))]
    return logger
