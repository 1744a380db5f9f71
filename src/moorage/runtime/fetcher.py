"""One node's downloads: each source is fetched once, however many replicas wait for it."""

import json
import os
import sys
import time
from dataclasses import astuple, dataclass, field
from pathlib import Path

from moorage.engines.causes import Cause, find_cause
from moorage.runtime.processes import Process
from moorage.runtime.sources import Source
from moorage.spec.findings import Code

ABANDONED_AFTER_SECONDS = 10
"""A download that nobody has asked about for this long is ended. The next one resumes it."""


@dataclass(frozen=True)
class Fetch:
    """How far a download is. It has ended when there is a folder or a problem."""

    progress: str | None = None
    folder: str | None = None
    problem: Cause | None = None


@dataclass
class _Download:
    process: Process
    asked_at: float = 0
    fetch: Fetch = Fetch()
    other_lines: list[str] = field(default_factory=list)


class Fetcher:
    def __init__(self) -> None:
        self._downloads: dict[Source, _Download] = {}
        self._folders: dict[Source, str] = {}

    def poll(self, source: Source, token: str | None) -> Fetch:
        """Start the download if need be, and say how far it is."""
        folder = self.folder_of(source)
        if folder and Path(folder).is_dir():
            return Fetch(folder=folder)
        if source.commit is None:
            advice = "put the folder at the same path on every node, or use a hub id"
            return Fetch(problem=Cause(Code.MODEL_NOT_FOUND, f"there is no folder {source.name}", advice))
        if source not in self._downloads:
            self._downloads[source] = _Download(_start(source, token))
        download = self._downloads[source]
        download.asked_at = time.monotonic()
        fetch = _read(download)
        if fetch.folder:
            self._folders[source] = fetch.folder
        if fetch.folder or fetch.problem:
            self._downloads.pop(source).process.kill()
        return fetch

    def folder_of(self, source: Source) -> str | None:
        return source.name if source.commit is None else self._folders.get(source)

    def end_abandoned(self, after: float = ABANDONED_AFTER_SECONDS) -> None:
        for source, download in list(self._downloads.items()):
            if time.monotonic() - download.asked_at >= after:
                self._downloads.pop(source).process.kill()


def _start(source: Source, token: str | None) -> Process:
    env = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **({"HF_TOKEN": token} if token else {})}
    argv = [sys.executable, "-P", "-m", "moorage.runtime.download", json.dumps(astuple(source))]
    return Process(argv, env, [token] if token else [])


def _read(download: _Download) -> Fetch:
    code = download.process.exit_code()
    for line in download.process.take_lines():
        if not line.startswith('{"'):
            download.other_lines.append(line)
        elif "problem" in (report := json.loads(line)):
            name, message, advice = report["problem"]
            return Fetch(problem=Cause(Code(name), message, advice))
        else:
            download.fetch = Fetch(**report)
    if code is None or download.fetch.folder:
        return download.fetch
    unexplained = Cause(Code.REPLICA_FAILED, f"the download ended with code {code}")
    return Fetch(problem=find_cause(download.other_lines) or unexplained)
