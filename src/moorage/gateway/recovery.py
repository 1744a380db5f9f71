"""What becomes of a request whose engine failed: it is tried again, closed as it is, or given up."""

import asyncio

from aiohttp import web

from moorage.gateway.blame import Blame, judge
from moorage.gateway.bodies import Json
from moorage.gateway.continuation import choice_count, wants_usage, what_it_holds
from moorage.gateway.dispatch import Dispatcher, waited_too_long
from moorage.gateway.engines import EngineError, Engines
from moorage.gateway.errors import ApiError
from moorage.gateway.exchange import Exchange
from moorage.gateway.paths import CHAT, COMPLETIONS
from moorage.gateway.sse import DONE
from moorage.gateway.stream import Stream
from moorage.gateway.transcript import Said
from moorage.runtime.routes import Endpoint, Route

INQUEST_SECONDS = 0.25
"""Time for the other requests on a broken engine to be judged."""
_DO_NOT_RETRY = {"X-Should-Retry": "false"}
"""OpenAI's and Anthropic's clients would otherwise send it twice more."""


class Recovery:
    def __init__(
        self, exchange: Exchange, route: Route, fields: Json, dispatcher: Dispatcher, engines: Engines
    ) -> None:
        self.said: Said | None = None
        self._exchange, self._route, self._fields = exchange, route, fields
        self._dispatcher, self._engines = dispatcher, engines
        self._progress: list[int] = []
        self._broken: list[Endpoint] = []

    async def after(self, fault: EngineError, endpoint: Endpoint, stream: Stream | None) -> web.StreamResponse | None:
        """Returns the final answer, or None when the request is to go to an engine again. Raises to give it up."""
        chunks_before = len(self.said.pieces) if self.said else 0
        if stream and stream.has_begun and (stream.is_over or await self._close_if_finished(stream, fault)):
            return stream.response
        if fault.blameless:
            self._check_patience(fault)
        elif await self._is_guilty(endpoint, len(self.said.pieces) - chunks_before if self.said else 0):
            if fault.answer is not None and not self.said:
                fault.answer.headers.update(_DO_NOT_RETRY)
                return fault.answer
            message = (
                f"An engine of the model {self._route.name!r} failed {len(self._progress)} times during this request "
                f"({fault}). The request may be the cause, so it is not tried again."
            )
            raise ApiError(502, "engine_failed", message, headers=_DO_NOT_RETRY)
        if not self._route.model.url:
            await self._dispatcher.pause_before_retry(self._exchange, self._route)
        return None

    async def _close_if_finished(self, stream: Stream, fault: EngineError) -> bool:
        """False when the stream needs an engine to go on. Raises when it cannot go on."""
        if self._exchange.request.path not in (CHAT, COMPLETIONS):
            raise _interrupted(fault, "only chats and completions can be continued")
        said = self.said = stream.transcript.read()
        held = what_it_holds(self._fields, said)
        obstacle = held and f"a stream with {held} cannot be continued"
        if not self._route.model.resume_streams:
            obstacle = "resume_streams is off"
        if said.has_usage or len(said.finish_reasons) >= choice_count(self._fields):
            if said.has_usage or obstacle or not wants_usage(self._fields):
                await stream.send(DONE)
                return True
        elif obstacle:
            raise _interrupted(fault, obstacle)
        return False

    def _check_patience(self, fault: EngineError) -> None:
        exchange, route = self._exchange, self._route
        if route.model.url:
            raise ApiError(502, "engine_unreachable", f"The server of the model {route.name!r} failed: {fault}.")
        if exchange.attempts >= len(route.endpoints) and exchange.queue_seconds >= route.model.timeouts.queue:
            raise waited_too_long(route, f"an engine was tried, but {fault}")

    async def _is_guilty(self, endpoint: Endpoint, progress: int) -> bool:
        if endpoint.lost and endpoint in self._broken:
            return False  # One death, met twice.
        self._broken.append(endpoint)
        self._progress.append(progress)
        blame = judge(self._progress)
        if blame is Blame.GUILTY:
            self._engines.explained.add(endpoint)
        elif blame is Blame.DOUBTFUL:
            await asyncio.sleep(INQUEST_SECONDS)
            return endpoint not in self._engines.explained
        return blame is Blame.GUILTY


def _interrupted(fault: EngineError, obstacle: str) -> ApiError:
    return ApiError(502, "stream_interrupted", f"The engine failed ({fault}), and {obstacle}.")
