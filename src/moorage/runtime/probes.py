"""Asking an engine whether it works. A health route is not enough: vLLM's answers while its requests hang."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from moorage.engines.causes import Cause
from moorage.engines.metrics import read_metrics
from moorage.runtime.routes import Endpoint
from moorage.spec.config import Runner
from moorage.spec.findings import Code
from moorage.spec.units import format_duration

RETRY_SECONDS = 0.2
WATCH_SECONDS = 2


class Prober:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, runner: Runner) -> None:
        self._session = session
        self._endpoint = endpoint
        self._root = endpoint.url.removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {endpoint.key}"}
        if runner == "generate":
            self._trials = [("/v1/completions", {"prompt": "Hello", "max_tokens": 1})]
        else:
            # Not every pooling model embeds: rerankers and classifiers answer on vLLM's general route.
            self._trials = [("/v1/embeddings", {"input": "Hello"}), ("/pooling", {"input": "Hello"})]

    async def until_it_generates(self) -> Cause | None:
        """Returns once the engine has answered a real request, or has refused one for good."""
        while True:
            try:
                refusal = await self._try_a_request()
            except aiohttp.ClientError:
                await asyncio.sleep(RETRY_SECONDS)
            else:
                await self._read_metrics()
                return Cause(Code.REPLICA_FAILED, f"its first request failed: {refusal}") if refusal else None

    async def until_it_stalls(self, current_limit: Callable[[], float]) -> Cause:
        """Half way through a silence, a request of our own tells a stalled engine from a slow client."""
        progress, moved_at = self._progress(), time.monotonic()
        while time.monotonic() - moved_at < (limit := current_limit()):
            await asyncio.sleep(min(WATCH_SECONDS, limit / 8))
            responsive = await self._read_metrics(within=limit / 4)
            idle = responsive and not self._endpoint.ongoing
            in_doubt = time.monotonic() - moved_at > limit / 2
            if idle or self._progress() != progress or (in_doubt and await self._answers(within=limit / 4)):
                progress, moved_at = self._progress(), time.monotonic()
        advice = "raise timeouts.stall, if one step of this model can take that long"
        return Cause(Code.REPLICA_FAILED, f"it made no progress for {format_duration(limit)}", advice)

    def _progress(self) -> tuple[float, ...]:
        metrics = self._endpoint.metrics
        return metrics.prompt_tokens, metrics.generation_tokens, self._endpoint.answered

    async def _answers(self, within: float) -> bool:
        try:
            return await asyncio.wait_for(self._try_a_request(), within) is None
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def _try_a_request(self) -> str | None:
        """Returns the engine's refusal, if any."""
        refusals = []
        for path, fields in self._trials:
            body = {"model": self._endpoint.served_name, **fields}
            async with self._session.post(self._root + path, json=body, headers=self._headers) as response:
                text = await response.text(errors="replace")
                if response.ok:
                    return None
                if response.status == 503:
                    response.raise_for_status()
                refusals.append(f"{response.status} {text[:300]}")
        return refusals[0]

    async def _read_metrics(self, within: float = 10) -> bool:
        timeout = aiohttp.ClientTimeout(total=within)
        try:
            async with self._session.get(f"{self._root}/metrics", headers=self._headers, timeout=timeout) as response:
                self._endpoint.metrics = read_metrics(await response.text(errors="replace"))
        except (aiohttp.ClientError, TimeoutError):
            return False
        return True
