"""Watches an engine that serves, until it stalls or fails every request."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

from moorage.agent.clock import AwakeClock
from moorage.agent.probes import ProbeFault, Prober
from moorage.spec.failure import Failure
from moorage.spec.findings import Code
from moorage.spec.measurement import Metrics
from moorage.spec.routes import Activity
from moorage.spec.units import format_duration

BUSY_POLL_SECONDS, IDLE_POLL_SECONDS = 2, 30
METRICS_SECONDS = 30
SUSPECT_AFTER_FAILURES = 3
"""Clients' requests in a row. They may all be bad ones, so only our own probes condemn an engine."""
PROBES, BETWEEN_PROBES_SECONDS = 3, 0.5


class Watchdog:
    def __init__(
        self, prober: Prober, clock: AwakeClock, limit: float, metrics: Metrics, on_metrics: Callable[[Metrics], None]
    ) -> None:
        """`limit` is `timeouts.stall`."""
        self._prober, self._clock, self._on_metrics = prober, clock, on_metrics
        self._limit, self._metrics, self._activity = limit, metrics, Activity()
        self._is_suspect = False
        self._stirred = asyncio.Event()
        """There has been traffic, or a new limit, since the last poll."""

    def set_limit(self, limit: float) -> None:
        if limit != self._limit:
            self._limit = limit
            self._stirred.set()

    def see(self, activity: Activity | None) -> None:
        """None says that no gateway has a request open on it."""
        before = self._activity
        self._activity = activity = activity or Activity(0, before.answered, before.failed_in_a_row)
        if activity != before:
            self._stirred.set()
        if activity.failed_in_a_row != before.failed_in_a_row:
            self._is_suspect = activity.failed_in_a_row >= SUSPECT_AFTER_FAILURES

    async def until_it_fails(self) -> Failure:
        """Half way through a silence, a request of our own tells a stalled engine from a slow client."""
        progress, moved_at = self._progress(), self._clock.now()
        await self._rest(random.random())  # Engines that started together are polled apart.
        while True:
            cache_usage = self._metrics.cache_usage or 0
            is_responsive = await self._poll()
            if self._is_suspect and (refusal := await self._keeps_refusing()):
                return Failure(Code.REPLICA_FAILED, f"it fails every request, and a probe too: {refusal.text}")
            is_idle = is_responsive and not (self._activity.ongoing or self._is_suspect)
            # While a long prompt is read no token is counted, and our own request would queue behind it.
            is_moving = self._progress() != progress or (self._metrics.cache_usage or 0) > cache_usage
            in_doubt = self._clock.now() - moved_at > self._limit / 2
            if is_idle or is_moving or (in_doubt and await self._answers()):
                progress, moved_at = self._progress(), self._clock.now()
            if self._clock.now() - moved_at >= self._limit:
                advice = "raise timeouts.stall, if one step of this model can take that long"
                return Failure(Code.REPLICA_FAILED, f"it made no progress for {format_duration(self._limit)}", advice)
            if not is_idle:
                self._stirred.set()
            elif await self._rest():
                moved_at = self._clock.now()  # Its silence until now was for want of work.
            if self._stirred.is_set():
                await asyncio.sleep(min(BUSY_POLL_SECONDS, self._limit / 8))

    async def _rest(self, share: float = 1) -> bool:
        """Until an idle engine's next poll. Returns whether that was cut short."""
        with suppress(TimeoutError):
            async with asyncio.timeout(share * min(IDLE_POLL_SECONDS, self._limit / 4)):
                await self._stirred.wait()
        return self._stirred.is_set()

    async def _poll(self) -> bool:
        self._stirred.clear()
        metrics = await self._prober.metrics(within=min(self._limit / 4, METRICS_SECONDS))
        if metrics and metrics != self._metrics:
            self._metrics = metrics
            self._on_metrics(metrics)
        return metrics is not None

    def _progress(self) -> tuple[float, ...]:
        return self._metrics.prompt_tokens, self._metrics.generation_tokens, self._activity.answered

    async def _answers(self) -> bool:
        try:
            return await self._probe() is None
        except TimeoutError:
            return False

    async def _keeps_refusing(self) -> ProbeFault | None:
        """An engine that is too busy to answer stays suspect, and so is held to the limit on stalls."""
        for attempt in range(PROBES):
            await asyncio.sleep(BETWEEN_PROBES_SECONDS if attempt else 0)
            try:
                refusal = await self._probe()
            except TimeoutError:
                return None
            if refusal is None or refusal.status == 429:
                return None
        return refusal

    async def _probe(self) -> ProbeFault | None:
        async with asyncio.timeout(self._limit / 4):
            refusal = await self._prober.probe()
        self._is_suspect &= refusal is not None
        return refusal
