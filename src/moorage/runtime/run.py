"""One run of one replica: its processes on every node, started and stopped as one."""

import asyncio
import secrets
import signal
import time
from collections import deque
from collections.abc import Callable

import aiohttp

from moorage.engines.causes import Cause, find_cause
from moorage.engines.site import Group
from moorage.runtime.agent import KILL_AFTER_SECONDS, Agent, Sighting
from moorage.runtime.assignment import Assignment
from moorage.runtime.host import Host, NodeError
from moorage.runtime.order import Order
from moorage.runtime.probes import Prober
from moorage.runtime.routes import Endpoint
from moorage.spec.findings import Code

LINES_KEPT_FOR_A_CAUSE = 500
LAST_WORDS_SECONDS = 20


class Run:
    def __init__(self, assignment: Assignment, host: Host) -> None:
        self.id = f"{assignment.id}#{secrets.token_hex(4)}"
        self.assignment = assignment
        self.endpoint = Endpoint(assignment.replica.name, "", secrets.token_urlsafe(24), assignment.replica.model)
        self.pids: list[int] = []
        self._host = host
        self._alive_on: set[str] = set()
        self._has_served = False
        self._all_gone = asyncio.Event()
        self._lines: deque[tuple[float, str]] = deque(maxlen=LINES_KEPT_FOR_A_CAUSE)

    async def start(self, session: aiohttp.ClientSession) -> Cause | None:
        """Returns once the replica has generated, or with the reason that it will not."""
        nodes, host = self.assignment.nodes, self._host
        address = host.address_of(nodes[0])
        port = await host.call(nodes[0], Agent.free_port)
        leader_port = await host.call(nodes[0], Agent.free_port) if len(nodes) > 1 else None
        self.endpoint.url = f"http://{address}:{port}/v1"
        for rank, part in enumerate(self.assignment.parts):
            group = Group(len(nodes), str(rank), address, str(leader_port), rank > 0) if leader_port else None
            self._alive_on.add(part.node)
            self._all_gone.clear()
            order = Order(self.assignment, part, port, group, str(self.endpoint.key))
            self.pids.append(await host.call(part.node, Agent.start, self.id, order))

        refusal = await self._prober(session).until_it_generates()
        self.pids = [pid for node in nodes for pid in await host.call(node, Agent.pids, self.id)]
        return refusal and (self._cause_in_log() or refusal)

    async def watch(self, session: aiohttp.ClientSession, stall_seconds: Callable[[], float]) -> Cause:
        self._has_served = True
        return await self._prober(session).until_it_stalls(stall_seconds)

    async def stop(self, *, gently: bool) -> None:
        """Returns once every process is gone, or its node is."""
        await asyncio.gather(*(self._stop_on(node, KILL_AFTER_SECONDS if gently else 0) for node in self._alive_on))
        if self._alive_on:
            await self._all_gone.wait()
        self.pids = []

    def see(self, node: str, sighting: Sighting) -> Cause | None:
        """Any exit is the whole replica's fault, even with code 0, which vLLM gives when a rank is killed."""
        self._lines.extend((time.monotonic(), line) for line in sighting.lines)
        if sighting.gone:
            self.forget(node)
        if sighting.exit_code is None:
            return None
        where = f" on {node}" if len(self.assignment.nodes) > 1 else ""
        if sighting.exit_code == -signal.SIGKILL:
            advice = "if nobody killed it, the kernel did, for want of RAM: see dmesg"
            return Cause(Code.REPLICA_FAILED, f"its engine{where} was killed (SIGKILL)", advice)
        how = signal.strsignal(-sighting.exit_code) if sighting.exit_code < 0 else f"exit code {sighting.exit_code}"
        return self._cause_in_log() or Cause(Code.REPLICA_FAILED, f"its engine{where} ended ({how})")

    def forget(self, node: str) -> None:
        self._alive_on.discard(node)
        if not self._alive_on:
            self._all_gone.set()

    async def _stop_on(self, node: str, grace: float) -> None:
        try:
            if not await self._host.call(node, Agent.stop, self.id, grace):
                self.forget(node)
        except NodeError:
            self.forget(node)

    def _cause_in_log(self) -> Cause | None:
        """Once it serves, older errors are about requests, and do not explain a crash."""
        since = time.monotonic() - LAST_WORDS_SECONDS if self._has_served else float("-inf")
        return find_cause([line for at, line in self._lines if at >= since])

    def _prober(self, session: aiohttp.ClientSession) -> Prober:
        return Prober(session, self.endpoint, self.assignment.replica.runner)
