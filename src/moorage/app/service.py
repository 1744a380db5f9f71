"""The life of a server: listen, plan, launch, serve, drain. It runs on a thread and an event loop of its own."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp

from moorage.app.hosting import open_host
from moorage.app.operating import Operator
from moorage.app.preparing import first_plan, prepare
from moorage.gateway.access import load_access
from moorage.gateway.server import Gateway, listen
from moorage.runtime.controller import Controller
from moorage.runtime.decisions.instance import Phase
from moorage.runtime.journal import Journal
from moorage.runtime.reporting import failures
from moorage.runtime.routes import Routes
from moorage.runtime.threads import in_background, off_the_loop
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import CannotRunError, Code, Finding, MoorageError, error
from moorage.spec.plan import Plan
from moorage.spec.status import Event

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    ray: str | None
    wait_for_nodes: int | None
    rehearse: Cluster | None
    allow_partial: bool
    api_key_file: Path | None
    allow_unauthenticated: bool
    access_log: Path | None = None


class Service:
    """Its methods and futures are for any thread."""

    def __init__(self, config: Config, options: Options, tell: Callable[[Event | Plan], None] = lambda _: None) -> None:
        if sys.platform != "linux":
            raise CannotRunError(error(Code.ENGINE_MISSING, "serving needs Linux; plan, check and export work here"))
        import uvloop

        self._config, self._options, self._tell = config, options, tell
        access = load_access(
            options.host, api_key_file=options.api_key_file, allow_unauthenticated=options.allow_unauthenticated
        )
        self.needs_key = access.needs_key
        self._journal, self._routes = Journal(tell), Routes()
        self._routes.configure(config)
        own_file = Path(config.origin.file).absolute() if config.origin.file else None
        self._operator = Operator(self._routes, self._journal, own_file)
        self._gateway = Gateway(self._routes, self._journal, self._operator, access, access_log=options.access_log)
        self._socket = listen(options.host, options.port)
        self.url = _url_of(*self._socket.getsockname()[:2])

        self._loop = uvloop.new_event_loop()
        self._stop, self._stop_at_once, self._reload = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.settled: Future[list[Finding]] = Future()
        """Done when every replica is ready or has failed, with the failures; raises when nothing can be served."""
        self.ended = in_background(self._run)

    def stop(self, *, at_once: bool = False) -> None:
        self._set(self._stop)
        if at_once:
            self._set(self._stop_at_once)

    def reload(self) -> None:
        """Read the key file and the config file again."""
        self._set(self._reload)

    def _set(self, event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # The loop has closed, so there is nothing left to tell.
            self._loop.call_soon_threadsafe(event.set)

    def _run(self) -> None:
        try:
            with self._socket, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._live())
        except BaseExceptionGroup as group:
            cause = group.exceptions[0] if isinstance(group.exceptions[0], MoorageError) else group
            self._fail(cause)
        except BaseException as cause:  # noqa: BLE001  It goes to whoever waits.
            self._fail(cause)

    def _fail(self, cause: BaseException) -> None:
        if self.settled.done():
            raise cause
        self.settled.set_exception(cause)

    async def _live(self) -> None:
        async with AsyncExitStack() as stack:
            # The gateway is up first, so that /health and `status` answer while nodes are awaited.
            await self._gateway.start(self._socket)
            stack.push_async_callback(self._gateway.close)
            hosting = ExitStack()
            stack.push_async_callback(off_the_loop, hosting.close)
            session = await stack.enter_async_context(
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
            )
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            running = [
                tasks.create_task(self._launch(hosting, session, tasks)),
                tasks.create_task(self._reload_when_asked()),
            ]
            await self._stop.wait()
            for task in running:
                task.cancel()
            await self._drain()

    async def _launch(self, hosting: ExitStack, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        config, options = self._config, self._options
        deployment = replace(await off_the_loop(lambda: prepare(config)), rehearsed=options.rehearse is not None)
        opening = open_host(options.ray, options.wait_for_nodes, options.rehearse, self._tell_of_ray)
        host = await off_the_loop(lambda: hosting.enter_context(opening))
        plan = await off_the_loop(lambda: first_plan(deployment, host, allow_partial=options.allow_partial))
        self._tell(plan)
        controller = Controller(host, plan.cluster, deployment, self._routes, self._journal, session, tasks)
        self._operator.controller = controller
        await controller.start(plan)
        self.settled.set_result(await self._until_settled(controller))

    async def _until_settled(self, controller: Controller) -> list[Finding]:
        while not all(each.has_served or each.phase is Phase.FAILED for each in controller.wanted_instances()):
            await asyncio.sleep(POLL_SECONDS)
        failed = list(failures(controller.wanted_instances(), controller.intent.deployment.config))
        if failed and not any(route.endpoints or route.worth_waiting for route in self._routes.models.values()):
            raise CannotRunError(*failed)
        return failed

    async def _reload_when_asked(self) -> None:
        while True:
            await self._reload.wait()
            self._reload.clear()
            if problems := self._gateway.reload_keys():
                self._journal.record("keys", f"the old keys stay: {MoorageError(*problems)}")
            await self._operator.apply_own_file()

    async def _drain(self) -> None:
        self._gateway.stop_admitting()
        if controller := self._operator.controller:
            controller.wind_down()
            while not (controller.is_drained() or self._stop_at_once.is_set()):
                await asyncio.sleep(POLL_SECONDS)
            controller.close()

    def _tell_of_ray(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._journal.record, "ray", text)


def _url_of(host: str, port: int) -> str:
    """An address that a client on this machine can use."""
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
