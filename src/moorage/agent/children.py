"""Process groups on an event loop. One that runs and says nothing costs no thread and no CPU."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from moorage.agent.processes import READ_BYTES, ProcessGroup, members_of

_PIPE_BYTES = 2**20
"""The most that a pipe can hold."""
_SCAN_SHARE = 0.05
"""Of the loop's time, at most."""


class Child(ProcessGroup):
    """Once the command has exited, whatever it left behind is killed."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], secrets: Sequence[str], on_lines: Callable[[list[str]], None]
    ) -> None:
        super().__init__(argv, env, secrets)
        self._loop, self._on_lines = asyncio.get_running_loop(), on_lines
        self.exited: asyncio.Future[int] = self._loop.create_future()
        """Its exit code, after its last lines. It must not be cancelled."""
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self._read)
        try:
            pidfd = os.pidfd_open(self.pid)
        except (AttributeError, OSError):  # Kernels before 5.3, some sandboxes, and some builds of Python.
            threading.Thread(target=self._wait_on_a_thread, daemon=True).start()
        else:
            self._loop.add_reader(pidfd, self._on_exit, pidfd)

    def catch_up(self) -> None:
        """Hands over all that it has written so far."""
        for _ in range(_PIPE_BYTES // READ_BYTES):
            if not self._read():
                return

    def _read(self) -> bool:
        if self._output.closed or (output := self._output.read(READ_BYTES)) is None:
            return False
        if not output:
            self._close_output()
        elif lines := self._lines_in(output):
            self._on_lines(lines)
        return bool(output)

    def _close_output(self) -> None:
        if not self._output.closed:
            self._loop.remove_reader(self._output.fileno())
            self._output.close()
            if lines := self._lines_in(b""):
                self._on_lines(lines)

    def _wait_on_a_thread(self) -> None:
        self._child.wait()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._on_exit, None)

    def _on_exit(self, pidfd: int | None) -> None:
        if pidfd is not None:
            self._loop.remove_reader(pidfd)
            os.close(pidfd)
        self.kill()
        self.exited.set_result(self._child.wait())  # Whoever waits for it runs after the lines below.
        self.catch_up()
        self._close_output()


class GroupScanner:
    """Finding a group's members takes a look at every process of the machine, so all who ask share one."""

    def __init__(self) -> None:
        self._asked: set[int] = set()
        self._scan: asyncio.Task[dict[int, list[psutil.Process]]] | None = None
        self._not_before = 0.0

    async def members(self, group: int) -> list[psutil.Process]:
        """From a scan that begins after this call."""
        self._asked.add(group)
        self._scan = self._scan or asyncio.create_task(self._scan_soon())
        return (await asyncio.shield(self._scan)).get(group, [])

    async def _scan_soon(self) -> dict[int, list[psutil.Process]]:
        await asyncio.sleep(max(self._not_before - time.monotonic(), 0.005))
        asked, self._asked, self._scan = self._asked, set(), None
        began = time.thread_time()
        members = members_of(asked)
        self._not_before = time.monotonic() + (time.thread_time() - began) / _SCAN_SHARE
        return members
