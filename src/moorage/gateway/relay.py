"""Carries one request to an engine, and its answer back."""

import aiohttp
import orjson
from aiohttp import web

from moorage.gateway.bodies import Json
from moorage.gateway.dispatch import Dispatcher
from moorage.gateway.engines import Engines
from moorage.gateway.errors import ApiError
from moorage.gateway.exchange import REQUEST_ID, Exchange
from moorage.runtime.routes import Route


class Relay:
    def __init__(
        self, exchange: Exchange, route: Route, fields: Json, body: bytes, dispatcher: Dispatcher, engines: Engines
    ) -> None:
        self._exchange, self._route, self._fields, self._body = exchange, route, fields, body
        self._dispatcher, self._engines = dispatcher, engines

    async def run(self) -> web.StreamResponse:
        exchange, route, body = self._exchange, self._route, self._body
        endpoint = await self._dispatcher.acquire(exchange, route, None)
        response = None
        try:
            if self._fields["model"] not in (endpoint.served_name, *route.model.adapters):
                body = orjson.dumps(self._fields | {"model": endpoint.served_name})
            async with await self._engines.post(endpoint, exchange.request.path, body, {}) as answer:
                headers = {"Content-Type": answer.headers.get("Content-Type", ""), REQUEST_ID: exchange.id}
                response = web.StreamResponse(status=answer.status, headers=headers)
                await response.prepare(exchange.request)
                async for piece in answer.content.iter_any():
                    await response.write(piece)
            endpoint.answered += 1
            return response
        except aiohttp.ClientError:
            if response:
                raise ConnectionResetError from None
            raise ApiError(502, "engine_failed", f"The engine of the model {route.name!r} did not answer.") from None
        finally:
            self._dispatcher.release(route, endpoint)
