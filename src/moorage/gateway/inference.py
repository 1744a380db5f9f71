"""The routes that clients use: the list of models, and everything that goes on to an engine."""

import difflib
import math
import time

import orjson
from aiohttp import web

from moorage.gateway.access import Client
from moorage.gateway.bodies import BodyReader, Json, parse_object, with_defaults
from moorage.gateway.dispatch import Dispatcher, shutting_down
from moorage.gateway.engines import Engines
from moorage.gateway.errors import ApiError, json_response, try_later
from moorage.gateway.exchange import Exchange
from moorage.gateway.paths import INFERENCE_PATHS
from moorage.gateway.relay import Relay
from moorage.gateway.tally import Tallies
from moorage.runtime.routes import Route, Routes

MODELS = "/v1/models"
MAX_QUOTED_NAME = 200


class Inference:
    def __init__(
        self, routes: Routes, bodies: BodyReader, dispatcher: Dispatcher, engines: Engines, tallies: Tallies
    ) -> None:
        self._tallies = tallies
        self._routes, self._bodies, self._dispatcher, self._engines = routes, bodies, dispatcher, engines
        self._created = int(time.time())

    async def list_models(self, exchange: Exchange) -> web.Response:
        return json_response({"object": "list", "data": list(map(self._describe, self._names_for(exchange.client)))})

    async def get_model(self, exchange: Exchange) -> web.Response:
        name = exchange.request.path.removeprefix(f"{MODELS}/")
        self._route_for(exchange, name)
        return json_response(self._describe(name))

    async def forward(self, exchange: Exchange) -> web.StreamResponse:
        if not self._dispatcher.admitting:
            raise shutting_down()
        body = await self._bodies.read(exchange)
        fields = parse_object(body)
        route = self._route_for(exchange, fields.get("model"))
        allowance = exchange.client.allowance
        if allowance and (wait := allowance.spend(time.monotonic())):
            message = f"This key is limited to {allowance.per_minute:,} requests a minute."
            raise try_later(429, "rate_limit_exceeded", message, math.ceil(wait))
        if route.model.defaults and INFERENCE_PATHS[exchange.request.path].takes_defaults:
            fields = with_defaults(fields, route.model.defaults)
            body = orjson.dumps(fields)
        route.last_used = time.monotonic()
        tally = self._tallies.by_model[route.name]
        return await Relay(exchange, route, fields, body, self._dispatcher, self._engines, tally).run()

    def _route_for(self, exchange: Exchange, name: object) -> Route:
        if not isinstance(name, str):
            raise ApiError(400, "model_required", f"Name a model in `model`. {MODELS} lists them.", param="model")
        route = self._routes.by_name.get(name)
        if route is None:
            name = name[:MAX_QUOTED_NAME]
            close = difflib.get_close_matches(name, self._names_for(exchange.client), n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"{MODELS} lists those that do."
            raise ApiError(404, "model_not_found", f"The model {name!r} does not exist. {advice}", param="model")
        exchange.model = route.name
        if not exchange.client.may_use(name, route.name):
            raise ApiError(403, "model_not_allowed", f"This key may not use the model {name!r}.", param="model")
        return route

    def _names_for(self, client: Client) -> list[str]:
        return [name for name, route in self._routes.by_name.items() if client.may_use(name, route.name)]

    def _describe(self, name: str) -> Json:
        route = self._routes.by_name[name]
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "moorage",
            "parent": None if name == route.name else route.name,
            "max_model_len": route.max_model_len,
        }
