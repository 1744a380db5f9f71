"""Child processes that cannot outlive us, however we die."""

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil

MAX_LINE_CHARACTERS = 4000
MAX_UNREAD_LINES = 5000

# The command gets a session of its own, and in it a watcher that waits for our end of a pipe to close
# and then kills the whole group. The kernel closes the pipe even when we get SIGKILL. The watcher is
# forked twice, so it is nobody's child: Ray kills a worker's children before they can clean up.
_WATCHED = """
exec 3<&0 </dev/null
( (trap '' TERM INT HUP; read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&-
"""


class Process:
    """A command and all that it starts, with their output gathered line by line."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], secrets: Sequence[str] = ()) -> None:
        self._child = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "moorage", *argv],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            encoding="utf-8",
            errors="replace",
        )
        self._secrets = secrets
        self._unread: deque[str] = deque(maxlen=MAX_UNREAD_LINES)
        self._killed = False
        self._reader = threading.Thread(target=self._gather, args=[self._child.stdout], daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._child.pid

    def exit_code(self) -> int | None:
        """None while it runs. Once the command has exited, whatever it left behind is killed."""
        code = self._child.poll()
        if code is not None and not self._killed:
            self.kill()
            self._reader.join(timeout=0.2)  # Its last lines hold the cause.
        return code

    def is_gone(self) -> bool:
        """Whether every process of the group has ended, and so given back its memory."""
        return self.exit_code() is not None and not any(self._is_alive_in_group(pid) for pid in psutil.pids())

    def pids(self) -> list[int]:
        """The command's own, then those of its workers."""
        workers = []
        with suppress(psutil.Error):
            children = psutil.Process(self.pid).children(recursive=True)
            workers = [child.pid for child in children if "resource_tracker" not in " ".join(child.cmdline())]
        return [self.pid, *workers]

    def take_lines(self) -> list[str]:
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._killed = True
        if self._child.stdin:
            self._child.stdin.close()

    def _signal(self, number: int) -> None:
        # Until we kill the group, the watcher keeps its id from being given to another process.
        if not self._killed:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _is_alive_in_group(self, pid: int) -> bool:
        try:
            return os.getpgid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.NoSuchProcess):
            return False

    def _gather(self, output: IO[str]) -> None:
        with output:
            for line in output:
                for secret in self._secrets:
                    line = line.replace(secret, "***")
                if text := line.rstrip()[:MAX_LINE_CHARACTERS]:
                    self._unread.append(text)
