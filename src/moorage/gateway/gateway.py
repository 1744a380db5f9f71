"""The gateway: its routes, and its life from start to close. All that it knows of the engines is a `RouteTable`."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from moorage.gateway import limits
from moorage.gateway.admit.access import Access
from moorage.gateway.admit.bodies import BodyReader
from moorage.gateway.admit.front import Front, Handler
from moorage.gateway.admit.guard import Needs
from moorage.gateway.admit.listener import BACKLOG, allow_many_connections
from moorage.gateway.admit.token_file import ADMIN_TOKEN_VARIABLE, token_path, write_token
from moorage.gateway.context import RequestContext
from moorage.gateway.count.access_log import AccessLog
from moorage.gateway.count.counters import NO_MODEL, Counters
from moorage.gateway.count.reports import Reporter
from moorage.gateway.errors import json_response, try_later
from moorage.gateway.inference import MODELS, Inference
from moorage.gateway.paths import INFERENCE_PATHS
from moorage.gateway.relay.engines import Engines
from moorage.gateway.relay.stalls import StalledClients
from moorage.gateway.route.dispatch import Dispatcher, shutting_down
from moorage.gateway.route.pools import Pools
from moorage.spec.findings import Finding, InputError
from moorage.spec.routes import GatewayReport, Load, RouteTable

CLOSING_SECONDS = 0.5
"""Whoever closes the gateway has already waited for its requests."""
STALL_CHECK_SECONDS = 2


class Gateway:
    """It may be made on any thread. From `start` on it belongs to that event loop, but for `reload_keys`."""

    def __init__(
        self,
        name: str,
        table: RouteTable,
        access: Access,
        *,
        report: Callable[[GatewayReport], None],
        record: Callable[[str, str], None],
        access_log: Path | None = None,
    ) -> None:
        """`report` and `record`, which takes an event's subject and text, must not block."""
        self.bodies = BodyReader()
        self.handlers: dict[str, Handler] = {}
        self._access, self._record, self._access_log = access, record, access_log
        self._pools = Pools(table)
        self._reporter = Reporter(name, self._pools, report)
        self._dispatcher = Dispatcher(self._pools, self._reporter)
        self._engines: Engines | None = None
        self._without_model = Counters()
        self._on_close = AsyncExitStack()

    async def start(self, sock: socket.socket, extra_handlers: Mapping[str, Handler]) -> None:
        on_end = [self.bodies.release, self._count]
        if self._access_log:
            access_log = AccessLog(self._access_log)
            self._on_close.callback(access_log.close)
            on_end.append(access_log.write)
        allow_many_connections()
        self._engines = Engines()
        self._on_close.push_async_callback(self._engines.close)
        inference = Inference(self._pools, self.bodies, self._dispatcher, self._engines)
        self.handlers = {**extra_handlers, **self._own_handlers(inference)}
        # Cancelling the handler of a client that left is what closes its request to the engine.
        server = web.Server(
            Front(self.handlers, self._access, on_end).handle,
            handler_cancellation=True,
            keepalive_timeout=limits.IDLE_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=_protocol_logger(),
        )
        self._keep_token(sock.getsockname()[1])
        self._warn_about_keys()
        runner = web.ServerRunner(server, shutdown_timeout=CLOSING_SECONDS)
        await runner.setup()
        self._on_close.push_async_callback(runner.cleanup)
        await web.SockSite(runner, sock, backlog=BACKLOG).start()
        self._on_close.callback(asyncio.create_task(_drop_stalled(StalledClients(server))).cancel)
        self._reporter.report_at_once()

    def take(self, table: RouteTable) -> None:
        """An old table is answered too: it was sent again because a report did not arrive."""
        if table.version > self.table.version:
            difference = self._pools.take(table)
            if self._engines:
                self._engines.take_losses(difference.lost)
            self._dispatcher.reconsider(difference)
        self._reporter.report_at_once()

    def reload_keys(self) -> tuple[Finding, ...]:
        """For any thread. Returns what is wrong with the key file, if anything, and then the old keys stay."""
        try:
            self._access.reload()
        except InputError as invalid:
            return invalid.findings
        if self._access.key_file:
            self._record("keys", f"read again from {self._access.key_file}")
            self._warn_about_keys()
        return ()

    async def close(self) -> None:
        self._reporter.close()
        self._dispatcher.close()
        await self._on_close.aclose()

    @property
    def table(self) -> RouteTable:
        return self._pools.table

    def loads(self) -> dict[str, Load]:
        """As of now, for each model that has a request."""
        return {name: pool.load for name, pool in self._pools.busy_pools.items() if pool.admitted}

    def open_requests(self) -> dict[str, int]:
        """As of now, by the id of each endpoint that has any."""
        return {id_: each.ongoing for id_, each in self._pools.busy_upstreams.items() if each.ongoing}

    def counters(self) -> dict[str, Counters]:
        """For each model of the table, and `NO_MODEL`. They go on changing."""
        return {name: pool.counters for name, pool in self._pools.by_model.items()} | {NO_MODEL: self._without_model}

    def _own_handlers(self, inference: Inference) -> dict[str, Handler]:
        return {
            "/health": Handler("GET", Needs.NOTHING, self._health),
            "/ready": Handler("GET", Needs.NOTHING, self._ready),
            MODELS: Handler("GET", Needs.KEY, inference.list_models),
            f"{MODELS}/*": Handler("GET", Needs.KEY, inference.get_model),
            **dict.fromkeys(INFERENCE_PATHS, Handler("POST", Needs.KEY, inference.forward)),
        }

    async def _health(self, context: RequestContext) -> web.Response:
        return json_response({"status": "ok"})

    async def _ready(self, context: RequestContext) -> web.Response:
        """Open to anyone, so it names no model."""
        if not self._dispatcher.is_admitting:
            return shutting_down().response()
        if self._pools.missing:
            return try_later(503, "not_ready", "Not every model is up. `moorage status` says why.").response()
        return json_response({"status": "ready"})

    def _count(self, context: RequestContext) -> None:
        if context.route not in INFERENCE_PATHS:
            return
        if context.model is None:
            self._without_model.count(context)
        elif pool := self._pools.by_model.get(context.model):
            pool.counters.count(context)

    def _warn_about_keys(self) -> None:
        for finding in self._access.warnings:
            said = "; ".join((finding.message, *(fix.summary for fix in finding.fixes)))
            self._record("keys", ": ".join(filter(None, ("warning", str(finding.location), said))))
        # An unknown model is no error, since a later `apply` may add it. More often it is a slip.
        for client in self._access.clients:
            if unknown := sorted(name for name in client.models or () if name not in self._pools.by_name):
                shown = ("***" if self._access.may_be_a_key(name) else name for name in unknown)
                self._record("keys", f"{client.name} lists models that are not served: {', '.join(shown)}")

    def _keep_token(self, port: int) -> None:
        if not self._access.token_is_generated:
            return
        path = token_path(port)
        try:
            write_token(path, self._access.admin_token)
        except OSError as cause:
            advice = f"set {ADMIN_TOKEN_VARIABLE} to use status, logs, apply and the dashboard"
            self._record("gateway", f"cannot keep the admin token in {path} ({cause.strerror}); {advice}")
        else:
            self._on_close.callback(path.unlink, missing_ok=True)


async def _drop_stalled(stalled: StalledClients) -> None:
    while True:
        await asyncio.sleep(STALL_CHECK_SECONDS)
        stalled.drop(time.monotonic())


def _protocol_logger() -> logging.Logger:
    """aiohttp would log each malformed request with the line at fault, which may hold a key."""
    logger = logging.getLogger(f"{__name__}.protocol")
    logger.filters = [lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))]
    return logger
