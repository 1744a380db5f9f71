"""The routes behind `moorage status`, `logs` and `apply`, and the dashboard."""

import asyncio
from typing import Any, Protocol

from aiohttp import web

from moorage.gateway.bodies import BodyReader, parse_object
from moorage.gateway.errors import ApiError, json_response
from moorage.gateway.exchange import Exchange
from moorage.gateway.traffic import Traffic
from moorage.runtime.journal import MAX_LOG_LINES, Journal
from moorage.runtime.routes import Routes
from moorage.spec.findings import MoorageError, Report
from moorage.spec.schema import nearest
from moorage.spec.status import Status


class Operator(Protocol):
    """What the gateway needs of whoever runs the engines."""

    def status(self) -> Status: ...

    async def apply(self, request: dict[str, Any]) -> Report: ...

    def wake(self) -> None:
        """A request has begun to wait."""


class Admin:
    def __init__(
        self, routes: Routes, journal: Journal, operator: Operator, bodies: BodyReader, traffic: Traffic
    ) -> None:
        self._traffic = traffic
        self._routes, self._journal, self._operator, self._bodies = routes, journal, operator, bodies
        self._applying: set[asyncio.Task[Report]] = set()

    async def status(self, exchange: Exchange) -> web.Response:
        return json_response(self._operator.status().to_dict())

    async def overview(self, exchange: Exchange) -> web.Response:
        """The status, and what else a live view shows."""
        routes = self._routes.models.values()
        live = {
            "traffic": self._traffic.to_dict(),
            "endpoints": {
                endpoint.name: {"ongoing": endpoint.ongoing, "cache_usage": endpoint.metrics.cache_usage}
                for route in routes
                for endpoint in route.endpoints
            },
            "url_models": [route.name for route in routes if route.model.url],
            "events": list(self._journal.events),
        }
        return json_response(self._operator.status().to_dict() | live)

    async def logs(self, exchange: Exchange) -> web.Response:
        name = exchange.request.query.get("model", "")[:1024]
        route = self._routes.by_name.get(name)
        if route is None:
            advice = nearest(name, list(self._routes.by_name)) or [f"it has {', '.join(self._routes.models)}"]
            raise ApiError(404, "model_not_found", f"this server has no model {name!r}; {advice[0]}")
        if route.model.url:
            raise ApiError(404, "model_not_found", f"{name} is a url model, so its log is with the server that runs it")
        lines = self._journal.log_of(route.name, _number(exchange, "after", 0))
        skipped = max(0, len(lines) - _number(exchange, "lines", MAX_LOG_LINES))
        return json_response({"lines": lines[skipped:], "last": lines[-1].number if lines else None})

    async def apply(self, exchange: Exchange) -> web.Response:
        request = parse_object(await self._bodies.read(exchange))
        # A change that has begun is seen through, whether or not its client stays to hear the outcome.
        task = asyncio.create_task(self._apply(request))
        self._applying.add(task)
        task.add_done_callback(self._applying.discard)
        return json_response((await asyncio.shield(task)).to_dict())

    async def close(self) -> None:
        for task in self._applying:
            task.cancel()
        await asyncio.gather(*self._applying, return_exceptions=True)

    async def _apply(self, request: dict[str, Any]) -> Report:
        try:
            return await self._operator.apply(request)
        except MoorageError as failure:
            return Report(failure.findings)


def _number(exchange: Exchange, name: str, default: int) -> int:
    text = exchange.request.query.get(name, str(default))
    if not (text.isdecimal() and len(text) < 20):
        raise ApiError(400, "invalid_parameter", f"{name} must be a whole number.", param=name)
    return int(text)
