"""Time that stands still while this process does, so that a frozen node blames no engine when it thaws."""

import asyncio
import time

_BEAT_SECONDS = 0.25


class AwakeClock:
    def __init__(self) -> None:
        self._counted, self._counted_at = 0.0, time.monotonic()

    def now(self) -> float:
        return self._counted + min(time.monotonic() - self._counted_at, 2 * _BEAT_SECONDS)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            self._counted, self._counted_at = self.now(), time.monotonic()
