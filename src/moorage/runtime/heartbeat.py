"""Our own check that a node is alive. Ray takes 14 s to report a killed node, and over a minute for a frozen one."""

import asyncio
from collections.abc import Callable, Mapping

from moorage.runtime.agent import Agent, Sighting
from moorage.runtime.host import Host, NodeError

BEAT_SECONDS = 0.25
LOST_AFTER_SECONDS = 7


async def until_lost(host: Host, node: str, see: Callable[[str, Mapping[str, Sighting]], None]) -> str:
    """Hands each of the agent's reports to `see`, and returns why they stopped."""
    while True:
        report = asyncio.ensure_future(host.call(node, Agent.observe))
        try:
            # Counted in beats and not by the clock, so that a pause of our own loses no node.
            for _ in range(int(LOST_AFTER_SECONDS / BEAT_SECONDS)):
                if not report.done():
                    await asyncio.wait([report], timeout=BEAT_SECONDS)
            if not report.done():
                return f"it has not answered for {LOST_AFTER_SECONDS} s"
            see(node, report.result())
        except NodeError as cause:
            return str(cause)
        finally:
            report.cancel()
        await asyncio.sleep(BEAT_SECONDS)
