"""Carries one request to an engine and its answer back, on as many engines as that takes."""

import asyncio
import time
from dataclasses import dataclass

import aiohttp
import orjson
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from moorage.gateway.blame import MAX_FAULTS
from moorage.gateway.bodies import Json
from moorage.gateway.dispatch import Dispatcher
from moorage.gateway.engines import EngineError, Engines, Link
from moorage.gateway.errors import ApiError
from moorage.gateway.exchange import Exchange
from moorage.gateway.paths import CHAT, COMPLETIONS
from moorage.gateway.recovery import Recovery
from moorage.gateway.resumption import take_up
from moorage.gateway.routing import Prefix
from moorage.gateway.splice import Splice
from moorage.gateway.stream import Stream
from moorage.gateway.tally import Tally
from moorage.runtime.routes import Endpoint, Route

SILENT_SECONDS = 1
"""An engine with requests open that has sent nothing for this long may be frozen already."""

_UNREACHED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


@dataclass(slots=True)
class Relay:
    exchange: Exchange
    route: Route
    fields: Json
    body: bytes
    dispatcher: Dispatcher
    engines: Engines
    tally: Tally
    _stream: Stream | None = None
    _recovery: Recovery | None = None

    async def run(self) -> web.StreamResponse:
        try:
            return await self._until_answered()
        except ApiError as error:
            if not (self._stream and self._stream.has_begun):
                raise
            await self._stream.fail(error)
            return self._stream.response

    async def _until_answered(self) -> web.StreamResponse:
        exchange, route = self.exchange, self.route
        prefix = Prefix(self.fields) if len(route.endpoints) > 1 else None
        while True:
            endpoint = await self.dispatcher.acquire(exchange, route, prefix)
            exchange.attempts, exchange.replica = exchange.attempts + 1, endpoint.name
            response = None
            try:
                return (response := await self._attempt(endpoint))
            except EngineError as caught:
                fault = caught
                self.dispatcher.shun(endpoint)
            finally:
                # A client may leave the moment it has the last event, before the engine has closed its answer.
                endpoint.answered += response is not None or bool(self._stream and self._stream.is_over)
                self.dispatcher.release(route, endpoint)
            self._recovery = self._recovery or Recovery(exchange, route, self.fields, self.dispatcher, self.engines)
            if (response := await self._recovery.after(fault, endpoint, self._stream)) is not None:
                return response

    async def _attempt(self, endpoint: Endpoint) -> web.StreamResponse:
        began = time.monotonic()
        try:
            async with asyncio.timeout(None) as deadline:
                link = self.engines.watch(endpoint, deadline, began)
                try:
                    return await self._ask(endpoint, link)
                finally:
                    self.engines.unwatch(endpoint, link, deadline)
        except _UNREACHED as cause:
            self.exchange.queue_seconds += time.monotonic() - began
            raise EngineError("it takes no connection", blameless=True) from cause
        except TimeoutError as cause:
            not_ours = endpoint.excused or link.heard_at < began - SILENT_SECONDS
            raise EngineError("it was lost", blameless=not_ours and self.exchange.attempts < MAX_FAULTS) from cause
        except (aiohttp.ClientError, HttpProcessingError) as cause:
            transport = self.exchange.request.transport
            if transport is None or transport.is_closing():
                raise ConnectionResetError from cause  # aiohttp raises the same errors for both sides.
            raise EngineError("its connection broke") from cause

    async def _ask(self, endpoint: Endpoint, link: Link) -> web.StreamResponse:
        fields, stream = self.fields, self._stream
        splice: Splice | None = None
        if stream and self._recovery and (said := self._recovery.said) and (said.head or said.pieces):
            next_step = await take_up(fields, said, self.route.max_model_len, lambda f: self._count(endpoint, f))
            self.tally.resumed += 1
            if isinstance(next_step, bytes):
                await stream.send(next_step)
                return stream.response
            fields, splice = next_step.request, next_step.splice
        async with await self._post(endpoint, fields) as answer:
            link.heard_at = time.monotonic()
            content_type = answer.headers.get(hdrs.CONTENT_TYPE, "application/json")
            if answer.status == 200 and content_type.startswith("text/event-stream"):
                keep = self.route.model.resume_streams and self.exchange.request.path in (CHAT, COMPLETIONS)
                self._stream = stream = stream or Stream(self.exchange, self.tally, keep=keep)
                await stream.pass_on(answer.content, link, splice)
                return stream.response
            response = await self._whole(answer, content_type)
        if stream and stream.has_begun:
            message = f"The engine failed, and the next would not continue the answer (HTTP {response.status})."
            raise ApiError(502, "stream_interrupted", message)
        return response

    async def _post(self, endpoint: Endpoint, fields: Json) -> aiohttp.ClientResponse:
        asked_for = fields["model"]
        if asked_for != endpoint.served_name and asked_for not in self.route.model.adapters:
            fields = fields | {"model": endpoint.served_name}
        body = self.body if fields is self.fields else orjson.dumps(fields)
        return await self.engines.post(endpoint, self.exchange.request, body)

    async def _whole(self, answer: aiohttp.ClientResponse, content_type: str) -> web.Response:
        body = await answer.read()
        self.exchange.tail = (body,)
        response = web.Response(body=body, status=answer.status, headers={hdrs.CONTENT_TYPE: content_type})
        if answer.status >= 400 and (wait := answer.headers.get(hdrs.RETRY_AFTER)):
            response.headers[hdrs.RETRY_AFTER] = wait
        # vLLM answers 500 while it dies. The server of a url model has no stand-in, so its word is final.
        if answer.status in (500, 502, 503, 504) and not self.route.model.url:
            raise EngineError(f"it answered {answer.status}", blameless=answer.status == 503, answer=response)
        return response

    async def _count(self, endpoint: Endpoint, fields: Json) -> int:
        async with await self._post(endpoint, fields) as answer:
            await self._whole(answer, "application/json")
            try:
                return int(orjson.loads(await answer.read())["usage"]["prompt_tokens"])
            except (ValueError, LookupError, TypeError):
                return 0
