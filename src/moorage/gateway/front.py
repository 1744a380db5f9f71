"""The front of the gateway: every request is looked up, checked, answered and accounted for here."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from aiohttp import web

from moorage.gateway.access import Access
from moorage.gateway.errors import ApiError
from moorage.gateway.exchange import REQUEST_ID, Exchange
from moorage.gateway.guard import Needs, admit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Door:
    method: str
    needs: Needs
    handler: Callable[[Exchange], Awaitable[web.StreamResponse]]


class Front:
    def __init__(self, doors: Mapping[str, Door], access: Access, on_end: Sequence[Callable[[Exchange], None]]) -> None:
        """A path that ends in `*` is a prefix."""
        self._doors, self._access, self._on_end = doors, access, on_end
        self._prefixes = [path for path in doors if path.endswith("*")]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(request)
        try:
            response = await self._answer(exchange)
            if not response.prepared:
                exchange.status = response.status
                response.headers[REQUEST_ID] = exchange.id
            return response
        finally:
            exchange.seconds = time.monotonic() - exchange.started
            for account in self._on_end:
                account(exchange)

    async def _answer(self, exchange: Exchange) -> web.StreamResponse:
        request = exchange.request
        exchange.route = request.path if request.path in self._doors else self._by_prefix(request.path)
        door = self._doors.get(exchange.route or "")
        try:
            exchange.client = admit(request, door.needs if door else Needs.KEY, self._access)
            if door is None:
                raise ApiError(404, "unknown_route", _no_such_route(request.path, self._doors))
            if request.method != door.method and (request.method, door.method) != ("HEAD", "GET"):
                message = f"This route takes {door.method}."
                raise ApiError(405, "method_not_allowed", message, headers={"Allow": door.method})
            return await door.handler(exchange)
        except ApiError as refusal:
            exchange.error = refusal.code
            return refusal.response()
        except ConnectionError:
            return web.Response(status=exchange.status)  # Never sent: the client has left.
        except Exception as cause:
            if request.writer.output_size:
                raise
            # All but its message is logged, since that may quote a prompt.
            frames = "".join(traceback.format_tb(cause.__traceback__))
            log.error("%s in request %s\n%s", type(cause).__name__, exchange.id, frames)
            exchange.error = "internal_error"
            return ApiError(500, exchange.error, "The gateway failed on this request. Its log has more.").response()

    def _by_prefix(self, path: str) -> str | None:
        return next((prefix for prefix in self._prefixes if path.startswith(prefix[:-1])), None)


def _no_such_route(path: str, doors: Mapping[str, Door]) -> str:
    """The usual cause is a base URL with no /v1, or with two."""
    meant = next(
        (other for other in (f"/v1{path}", path.removeprefix("/v1"), path.rstrip("/")) if other in doors), None
    )
    return f"There is no route {path[:200]!r}." + (f" Did you mean {meant!r}?" if meant else "")
