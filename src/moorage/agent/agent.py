"""The node agent: the only code that starts engines. An object on this machine, and inside an actor on a Ray node.

It is told what should run, brings that about on a thread and a loop of its own, and reports how far it is.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psutil
import uvloop

from moorage.agent.outbox import Outbox
from moorage.agent.ports import Ports
from moorage.agent.probes import probing_session
from moorage.agent.runner import NodeServices, ProcessRunner
from moorage.spec.failure import Failure
from moorage.spec.node_messages import HAS_PROCESSES, NodeReport, NodeSpec, Stage, Telemetry
from moorage.spec.routes import Activity

CLOSE_SECONDS = 3

T = TypeVar("T")


@dataclass(frozen=True)
class SyncRequest:
    known_version: int = 0
    """Of the last report that arrived."""
    spec: NodeSpec | None = None
    hub_settings: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The server's token and the hub that it is for, as variables for the spec's downloads."""
    activity: Mapping[str, Activity] | None = None
    """With a value, a process that is not in it has no open request."""


@dataclass(frozen=True)
class SyncReply:
    report: NodeReport | None
    """None when it is the known one."""
    telemetry: Telemetry


class Agent:
    """Any thread may call it, until `close`."""

    def __init__(self, address: str = "127.0.0.1", on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called on the agent's thread when there is a new report, and must not block."""
        self._runners: dict[str, ProcessRunner] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._listed: Mapping[str, object] = {}
        self._active: Mapping[str, Activity] = {}
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="moorage-agent", daemon=True)
        self._thread.start()
        self._node = self._call(self._open(address, on_change))

    def sync(self, request: SyncRequest) -> SyncReply:
        """Returns at once. What comes of the request is in later replies."""
        return self._call(self._sync(request))

    def kill_engines(self, why: Failure) -> None:
        """Each that has a process fails with this."""
        self._loop.call_soon_threadsafe(self._kill_engines, why)

    def close(self) -> None:
        """Kills everything, and waits a moment for it to end."""
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _open(self, address: str, on_change: Callable[[], None]) -> NodeServices:
        node = NodeServices(address, _interface_at(address), probing_session(), Outbox(on_change), Ports(address))
        self._ticking = asyncio.create_task(node.clock.run())
        return node

    async def _sync(self, request: SyncRequest) -> SyncReply:
        outbox = self._node.outbox
        if request.spec and request.spec.version > outbox.spec_version:
            self._node.fetcher.hub_settings = request.hub_settings
            self._take(request.spec)
        if request.activity is not None:
            for process in (self._active.keys() | request.activity.keys()) & self._runners.keys():
                self._runners[process].see(request.activity.get(process))
            self._active = request.activity
        return SyncReply(outbox.report_after(request.known_version), outbox.take_telemetry())

    def _take(self, spec: NodeSpec) -> None:
        before, self._listed, self._node.withheld = self._listed, spec.processes, spec.withheld
        for id_, process in spec.processes.items():
            if id_ not in self._runners:
                self._runners[id_] = ProcessRunner(process, self._node)
                self._tasks.add(task := asyncio.create_task(self._run(id_)))
                task.add_done_callback(self._tasks.discard)
            elif process is not before.get(id_):
                self._runners[id_].take(process)
        for id_ in before.keys() - spec.processes.keys():
            self._runners[id_].kill()
            self._forget_if_done(id_)
        self._node.outbox.acknowledge(spec.version)

    async def _run(self, id_: str) -> None:
        await self._runners[id_].run()
        self._forget_if_done(id_)

    def _forget_if_done(self, id_: str) -> None:
        if id_ not in self._listed and self._runners[id_].status.stage is Stage.GONE:
            del self._runners[id_]
            self._node.outbox.forget(id_)

    def _kill_engines(self, why: Failure) -> None:
        for runner in self._runners.values():
            if runner.status.stage in HAS_PROCESSES:
                runner.kill(why)

    async def _close(self) -> None:
        for runner in self._runners.values():
            runner.kill()
        await self._node.fetcher.close()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSE_SECONDS)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.wait(others)
        await self._node.session.close()


def _interface_at(address: str) -> str | None:
    named = psutil.net_if_addrs().items()
    return next((name for name, found in named if any(each.address == address for each in found)), None)
