"""One node's downloads: each source is fetched once, however many replicas wait for it."""

import asyncio
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

from moorage.agent.children import Child
from moorage.agent.processes import MAX_UNREAD_LINES
from moorage.engines.failures import find_failure
from moorage.spec.failure import Failure
from moorage.spec.findings import Code
from moorage.spec.sources import Source

ABANDONED_AFTER_SECONDS = 10
"""A download that nobody has waited for in this long is ended. The next one resumes it."""
PROGRESS_SECONDS = 3


class _Download:
    def __init__(self, source: Source, token: str | None) -> None:
        self.progress: str | None = None
        self.waiters: list[Callable[[], None]] = []
        """Each is called when `progress` changes."""
        self.ending: asyncio.TimerHandle | None = None
        self._progress_at = float("-inf")
        self._lines: deque[str] = deque(maxlen=MAX_UNREAD_LINES)
        env = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **({"HF_TOKEN": token} if token else {})}
        argv = [sys.executable, "-P", "-m", "moorage.agent.download", json.dumps(astuple(source))]
        self.child = Child(argv, env, [token] if token else [], self._read)
        self._outcome: str | Failure | None = None

    def outcome(self) -> str | Failure:
        """The folder, or why there is none, once the process has exited."""
        unexplained = Failure(Code.REPLICA_FAILED, f"the download ended with code {self.child.exited.result()}")
        return self._outcome or find_failure(list(self._lines)) or unexplained

    def _read(self, lines: list[str]) -> None:
        for line in lines:
            try:
                report = json.loads(line)
            except ValueError:
                report = None
            match report:
                case {"progress": str(progress)}:
                    self._note(progress)
                case {"folder": str(folder)}:
                    self._end_with(folder)
                case {"problem": [code, message, advice]}:
                    self._end_with(Failure(Code(code), message, advice))
                case _:
                    self._lines.append(line)

    def _note(self, progress: str) -> None:
        if time.monotonic() - self._progress_at >= PROGRESS_SECONDS:
            self.progress, self._progress_at = progress, time.monotonic()
            for waiter in self.waiters:
                waiter()

    def _end_with(self, outcome: str | Failure) -> None:
        self._outcome = outcome
        self.child.kill()  # A thread of the hub's client could keep it alive.


class Fetcher:
    def __init__(self) -> None:
        self.token: str | None = None
        """The hub's, for downloads that start from now on."""
        self._downloads: dict[Source, _Download] = {}
        self._folders: dict[Source, str] = {}

    async def fetch(self, source: Source, on_progress: Callable[[], None]) -> Failure | None:
        """Returns once `folder_of` has the source, or with the reason that it will not."""
        if (folder := self.folder_of(source)) and Path(folder).is_dir():
            return None
        if source.commit is None:
            advice = "put the folder at the same path on every node, or use a hub id"
            return Failure(Code.MODEL_NOT_FOUND, f"there is no folder {source.name}", advice)
        download = self._downloads.get(source) or self._start(source)
        if download.ending:
            download.ending.cancel()
        download.waiters.append(on_progress)
        try:
            await asyncio.wait([download.child.exited])
        finally:
            download.waiters.remove(on_progress)
            if not download.waiters:
                loop = asyncio.get_running_loop()
                download.ending = loop.call_later(ABANDONED_AFTER_SECONDS, self._end, source, download)
        if isinstance(outcome := download.outcome(), Failure):
            return outcome
        self._folders[source] = outcome
        return None

    def folder_of(self, source: Source) -> str | None:
        return source.name if source.commit is None else self._folders.get(source)

    def progress_of(self, source: Source) -> str | None:
        return self._downloads[source].progress if source in self._downloads else None

    async def close(self) -> None:
        for source, download in list(self._downloads.items()):
            self._end(source, download)
            await asyncio.wait([download.child.exited], timeout=1)

    def _start(self, source: Source) -> _Download:
        download = self._downloads[source] = _Download(source, self.token)
        download.child.exited.add_done_callback(lambda _: self._end(source, download))
        return download

    def _end(self, source: Source, download: _Download) -> None:
        download.child.kill()
        if self._downloads.get(source) is download:
            del self._downloads[source]
