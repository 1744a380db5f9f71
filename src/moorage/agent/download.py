"""Fetches one source into the hub's cache. It is a process of its own, so that it can be ended at a deadline.

Each line that it prints is JSON: {"progress": text}, and last {"folder": path} or {"problem": [code, text, advice]}.
"""

import errno
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, errors, hf_hub_download, model_info
from tqdm import tqdm

from moorage.agent.files import files_needed, free_bytes_at, has_all_weights, is_weights
from moorage.spec.findings import Code
from moorage.spec.sources import Need, Source
from moorage.spec.units import MIB, format_size

PARALLEL_FILES = 8
HUB_DEADLINE_SECONDS = 20
DISK_HEADROOM_BYTES = 100 * MIB
REPORT_EVERY_SECONDS = 0.2

_FREE_SOME = "free some space, or point HF_HOME at a larger disk"


class DownloadError(Exception):
    """Its arguments are a code, a message and advice."""


def _say(**report: object) -> None:
    sys.stdout.write(json.dumps(report) + "\n")
    sys.stdout.flush()


class _Progress:
    """Adds up the bytes of all files, in place of a bar for each."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._said = total, 0, 0.0
        self._lock = threading.Lock()

    def add(self, size: int) -> None:
        with self._lock:
            self._done += size
            if time.monotonic() - self._said > REPORT_EVERY_SECONDS:
                self._said = time.monotonic()
                _say(progress=f"{min(self._done / self._total, 1):.0%} of {format_size(self._total)}")

    def bar_class(self) -> type[Any]:
        add = self.add

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(disable=True)
                add(options.get("initial", 0))

            def update(self, n: float | None = 1) -> None:
                add(int(n or 0))

        return Bar


def fetch(source: Source) -> Path:
    try:
        listing = model_info(source.name, revision=source.commit, timeout=HUB_DEADLINE_SECONDS).siblings or []
    except (errors.OfflineModeIsEnabled, httpx2.TransportError) as cause:
        return _from_cache(source, cause)
    names = [file.rfilename for file in listing]
    files, whole = files_needed(names, source), files_needed(names, replace(source, need=Need.WEIGHTS))
    if source.need is not Need.TOKENIZER and not any(map(is_weights, whole)):
        advice = "use a repository with safetensors weights; GGUF and ONNX files are not loaded"
        raise DownloadError(Code.MODEL_NOT_FOUND, f"{source.name} holds no weights that an engine can load", advice)

    download = partial(hf_hub_download, source.name, revision=source.commit)
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        size = sum(pool.map(partial(_bytes_to_fetch, source), files))
        _check_disk(source, size)
        bar = _Progress(size or 1).bar_class()
        paths = list(pool.map(lambda name: download(name, tqdm_class=bar), files))
    return Path(paths[0].removesuffix(files[0]))


def _bytes_to_fetch(source: Source, name: str) -> int:
    file = hf_hub_download(source.name, name, revision=source.commit, dry_run=True)
    return (file.file_size or 0) if file.will_download else 0


def _check_disk(source: Source, size: int) -> None:
    cache = Path(constants.HF_HUB_CACHE)
    free = free_bytes_at(cache)
    if size and size + DISK_HEADROOM_BYTES > free:
        message = f"{source.name} needs {format_size(size)}, and {cache} has {format_size(free)} free"
        raise DownloadError(Code.DISK_FULL, message, _FREE_SOME)


def _from_cache(source: Source, cause: Exception) -> Path:
    folder = Path(constants.HF_HUB_CACHE, f"models--{source.name.replace('/', '--')}", "snapshots", str(source.commit))
    if folder.is_dir() and (source.need is not Need.WEIGHTS or has_all_weights(folder)):
        return folder
    why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"the hub does not answer ({cause})"
    advice = "download it once with the hub in reach, or give a folder as the model"
    raise DownloadError(Code.HUB_UNREACHABLE, f"{source.name} is not fully in the cache, and {why}", advice)


def main() -> None:
    name, commit, need, with_code = json.loads(sys.argv[1])
    try:
        _say(folder=str(fetch(Source(name, commit, Need(need), with_code))))
    except DownloadError as problem:
        _say(problem=problem.args)
    except errors.GatedRepoError:
        _say(problem=[Code.MODEL_GATED, f"{name} is gated", "accept its licence on the hub, and set HF_TOKEN"])
    except (OSError, httpx2.HTTPError) as cause:
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            _say(problem=[Code.DISK_FULL, f"the disk filled up while {name} was downloading", _FREE_SOME])
        else:
            detail = str(cause).strip().partition("\n")[0]
            _say(problem=[Code.HUB_UNREACHABLE, f"could not download {name}: {detail}", None])


if __name__ == "__main__":
    main()
