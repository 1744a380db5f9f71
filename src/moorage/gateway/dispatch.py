"""Hands out places on replicas, and queues the requests for which there is none. It keeps the routes' counts."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from moorage.gateway import limits
from moorage.gateway.errors import ApiError, try_later
from moorage.gateway.exchange import Exchange
from moorage.gateway.line import Line
from moorage.gateway.routing import Affinity, Prefix, choose
from moorage.runtime.routes import Endpoint, Route, Routes
from moorage.spec.units import format_duration

SHUN_SECONDS = 1.0
"""A broken replica has the fewest requests and would draw them all, until the controller hears of it."""
SETTLE_SECONDS = 0.1
"""Engines on one node die moments apart. A request that met the second too would look like their killer."""


@dataclass(eq=False)
class _Waiter:
    prefix: Prefix | None
    outcome: asyncio.Future[Endpoint | ApiError]


class Dispatcher:
    def __init__(self, routes: Routes, wake: Callable[[], None]) -> None:
        self.admitting = True
        self._routes = routes
        self._wake = wake
        self._lines: dict[Route, Line[_Waiter]] = {}
        self._shunned: set[Endpoint] = set()
        self._affinity = Affinity()
        self._turn = 0

    async def acquire(self, exchange: Exchange, route: Route, prefix: Prefix | None) -> Endpoint:
        """Every endpoint that this returns must be released."""
        if not route.queued and (endpoint := self._claim(route, prefix)):
            return endpoint
        if refusal := self._why_not_wait(route):
            raise refusal
        began = time.monotonic()
        try:
            return await self._wait(exchange, route, prefix)
        finally:
            exchange.queue_seconds += time.monotonic() - began

    def release(self, route: Route, endpoint: Endpoint) -> None:
        endpoint.ongoing -= 1
        route.ongoing -= 1
        route.last_used = time.monotonic()
        if route.queued:
            self._advance(route)

    def shun(self, endpoint: Endpoint) -> None:
        if endpoint not in self._shunned:
            self._shunned.add(endpoint)
            asyncio.get_running_loop().call_later(SHUN_SECONDS, self._forgive, endpoint)

    async def pause_before_retry(self, exchange: Exchange, route: Route) -> None:
        """When the retry could only go to a broken replica, give the controller time to take that away."""
        only_broken = route.endpoints and self._shunned.issuperset(route.endpoints)
        seconds = SHUN_SECONDS if only_broken else SETTLE_SECONDS
        route.ongoing += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            route.ongoing -= 1
            exchange.queue_seconds += seconds

    def reconsider(self) -> None:
        """After any change to the routes."""
        for route in list(self._lines):
            self._advance(route)

    def _forgive(self, endpoint: Endpoint) -> None:
        self._shunned.discard(endpoint)
        self.reconsider()

    def _claim(self, route: Route, prefix: Prefix | None) -> Endpoint | None:
        candidates = [endpoint for endpoint in route.endpoints if not endpoint.lost]
        if self._shunned:
            candidates = [endpoint for endpoint in candidates if endpoint not in self._shunned] or candidates
        if most := route.model.max_ongoing_requests:
            candidates = [endpoint for endpoint in candidates if endpoint.ongoing < most]
        if not candidates:
            return None
        self._turn += 1
        endpoint = choose(candidates, self._affinity.warmest(prefix) if prefix else None, self._turn)
        if prefix:
            self._affinity.remember(prefix, endpoint)
        endpoint.ongoing += 1
        route.ongoing += 1
        return endpoint

    def _why_not_wait(self, route: Route) -> ApiError | None:
        if not self.admitting:
            return shutting_down()
        if self._routes.models.get(route.name) is not route:
            return ApiError(404, "model_not_found", f"The model {route.name!r} has been removed.", param="model")
        if not (route.endpoints or route.worth_waiting):
            return try_later(503, "model_unavailable", f"The model {route.name!r} is not up: {route.why_unavailable}.")
        return None

    async def _wait(self, exchange: Exchange, route: Route, prefix: Prefix | None) -> Endpoint:
        loop, client = asyncio.get_running_loop(), exchange.client.name
        waiter = _Waiter(prefix, loop.create_future())
        line = self._lines.setdefault(route, Line())
        if exchange.attempts:
            line.rejoin(client, waiter)
        elif turned_away := line.join(client, waiter, limits.MAX_QUEUED):
            message = f"The queue of the model {route.name!r} is full, with {limits.MAX_QUEUED:,} requests."
            turned_away.outcome.set_result(try_later(429, "queue_full", message))
        route.queued = len(line)
        try:
            self._wake()
            # Unlike a bare await, this never cancels the future, so a place that is granted is always seen.
            await asyncio.wait([waiter.outcome], timeout=route.model.timeouts.queue - exchange.queue_seconds)
        except asyncio.CancelledError:
            if waiter.outcome.done() and isinstance(granted := waiter.outcome.result(), Endpoint):
                self.release(route, granted)
            raise
        finally:
            if not waiter.outcome.done():
                line.leave(client, waiter)
                self._advance(route)
        if not waiter.outcome.done():
            raise waited_too_long(route, "every replica is busy" if route.endpoints else route.why_unavailable)
        outcome = waiter.outcome.result()
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    def _advance(self, route: Route) -> None:
        line = self._lines[route]
        while line and (outcome := self._claim(route, line.first().prefix) or self._why_not_wait(route)):
            line.take().outcome.set_result(outcome)
        route.queued = len(line)
        if not line:
            del self._lines[route]


def shutting_down() -> ApiError:
    return try_later(503, "shutting_down", "The server is shutting down.")


def waited_too_long(route: Route, reason: str) -> ApiError:
    waited = format_duration(route.model.timeouts.queue)
    return try_later(
        503, "queue_timeout", f"The model {route.name!r} could not take the request within {waited}: {reason}."
    )
