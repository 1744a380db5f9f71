"""Finds a model's small files, in a folder or on the hub. The only part of sizing that does I/O."""

import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from moorage.sizing.hub_errors import explain, failure
from moorage.sizing.models import files
from moorage.sizing.models.headers import MAX_HEADER_BYTES, Stored, parse_header, weigh, whole_checkpoint
from moorage.sizing.shape import ModelShape
from moorage.spec.config import ModelConfig
from moorage.spec.findings import Code, InputError, Location, error

T = TypeVar("T")

DEADLINE_SECONDS = 15
CACHED_DEADLINE_SECONDS = 3
"""With a copy in the cache there is less to wait for."""
MAX_REMOTE_SHARDS = 48

_HUB_ID = re.compile(r"(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?(?<!\.git)", re.ASCII)


@dataclass(frozen=True)
class _Source:
    folder: Path
    commit: str | None = None
    hub_files: Sequence[str] = ()
    """Empty unless the hub has just answered."""


def read_model(model: ModelConfig) -> ModelShape:
    """Raises `InputError`. Where the fault is not in a local file, its location is a key of moorage.yaml."""
    source = _find(model.source, model.revision, files.MODEL_FILES, "model")
    shape = files.shape_from(_read(source, files.MODEL_FILES, model.source), model.hf_overrides)
    stored = _local_headers(source.folder)
    if not stored and (shape.quantization or not shape.known):
        # For the rest the config alone is exact, and asking would only take time.
        stored = _hub_headers(model.source, source)
    adapters = [
        _read(_find(name, None, files.ADAPTER_FILES, "adapters"), files.ADAPTER_FILES, name)
        for name in model.adapters.values()
    ]
    rank = max(map(files.adapter_rank, adapters), default=0)
    return replace(weigh(shape, stored), revision=source.commit, adapter_slots=len(adapters), adapter_rank=rank)


def _find(name: str, revision: str | None, wanted: Sequence[str], key: str) -> _Source:
    """`wanted` starts with the one file that must be there."""
    # os.path answers False where pathlib would raise, as for a name that is too long.
    if os.path.isfile(Path(name, wanted[0])):  # noqa: PTH113
        return _Source(Path(name))
    is_hub_id = _HUB_ID.fullmatch(name) and ".." not in name and "--" not in name
    if os.path.isdir(name) and not (is_hub_id and "/" not in name):  # noqa: PTH112
        raise failure(Code.MODEL_NOT_FOUND, f"the folder {name} has no {wanted[0]}", key, "name the folder that has it")
    if not is_hub_id:
        message = f"{name!r:.200} is neither a folder nor a hub id"
        raise failure(Code.MODEL_NOT_FOUND, message, key, "write ORG/NAME, or the path of the model's folder")
    folder = _in_model_path(name, wanted[0])
    return _Source(folder) if folder else _from_hub(name, revision, wanted, key)


def _in_model_path(name: str, needed: str) -> Path | None:
    roots = [Path(root) for root in os.environ.get("MOORAGE_MODEL_PATH", "").split(os.pathsep) if root]
    any_case = "".join(f"[{char.lower()}{char.upper()}]" if char.isalpha() else char for char in name)
    found = (
        file for pattern in (name, any_case) for root in roots for file in sorted(root.glob(f"{pattern}/{needed}"))
    )
    return next((file.parent for file in found), None)


def _from_hub(name: str, revision: str | None, wanted: Sequence[str], key: str) -> _Source:
    from huggingface_hub import try_to_load_from_cache

    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if revision and not re.fullmatch(r"\w[\w.+/-]{0,199}", revision):
        raise failure(Code.MODEL_NOT_FOUND, f"{revision!r:.60} is not a branch, tag or commit", "revision")
    found = try_to_load_from_cache(name, wanted[0], revision=revision)
    cached = Path(found).parent if isinstance(found, str) else None
    deadline = CACHED_DEADLINE_SECONDS if cached else DEADLINE_SECONDS
    [fetch] = _within(deadline, [partial(_fetch, name, revision, wanted, cached)])
    cause = fetch.exception() if fetch.done() else TimeoutError(f"no answer in {deadline} s")
    if cause is None:
        return fetch.result()
    if cached:
        return _Source(cached, cached.name)
    raise explain(cause, name, revision, wanted[0], key) from cause


def _fetch(name: str, revision: str | None, wanted: Sequence[str], cached: Path | None) -> _Source:
    from huggingface_hub import hf_hub_download, model_info
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def display(self, *_: object, **__: object) -> bool:
            return False

    info = model_info(name, revision=revision, timeout=DEADLINE_SECONDS)
    listed = [file.rfilename for file in info.siblings or ()]
    folder = cached
    if folder is None or folder.name != info.sha:
        # Asked for by the revision's name, so that the cache can resolve that name offline.
        folder = Path(hf_hub_download(name, wanted[0], revision=revision, tqdm_class=Silent)).parent
    for file in wanted[1:]:
        if file in listed:
            hf_hub_download(name, file, revision=folder.name, tqdm_class=Silent)
    return _Source(folder, folder.name, listed)


def _within(seconds: float, jobs: Sequence[Callable[[], T]]) -> list[Future[T]]:
    """The hub's client takes its timeouts from the environment and retries. A late job is left behind."""

    def run(job: Callable[[], T], future: Future[T]) -> None:
        try:
            future.set_result(job())
        except Exception as cause:  # noqa: BLE001  Handed to the waiting thread.
            future.set_exception(cause)

    futures: list[Future[T]] = [Future() for _ in jobs]
    for job, future in zip(jobs, futures, strict=True):
        threading.Thread(target=run, args=(job, future), daemon=True).start()
    wait(futures, seconds)
    return futures


def _read(source: _Source, names: Sequence[str], owner: str) -> dict[str, files.File]:
    found = {}
    for path in filter(os.path.isfile, (source.folder / name for name in names)):
        try:
            with path.open("rb") as file:
                content = file.read(files.MAX_FILE_BYTES + 1)
        except OSError as cause:
            message = f"cannot read {path}: {cause.strerror}"
            raise InputError(error(Code.FILE_UNREADABLE, message, location=Location(str(path)))) from None
        found[path.name] = files.File(path.name, owner, content, None if source.commit else str(path))
    return found


def _local_headers(folder: Path) -> list[Stored]:
    """Nothing when they cannot be read: the config still gives an estimate, and the engine will name a broken file."""
    stored = []
    try:
        for name in whole_checkpoint([path.name for path in folder.iterdir() if path.is_file()]):
            with (folder / name).open("rb") as file:
                stored += parse_header(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)))
    except (OSError, ValueError):
        return []
    return stored


def _hub_headers(name: str, source: _Source) -> list[Stored]:
    shards = whole_checkpoint(source.hub_files)
    if not 0 < len(shards) <= MAX_REMOTE_SHARDS:
        return []
    from huggingface_hub import parse_safetensors_file_metadata

    jobs = [partial(parse_safetensors_file_metadata, name, shard, revision=source.commit) for shard in shards]
    headers = _within(DEADLINE_SECONDS, jobs)
    if not all(header.done() and header.exception() is None for header in headers):
        return []
    return [
        Stored(tensor, info.dtype, info.data_offsets[1] - info.data_offsets[0])
        for header in headers
        for tensor, info in header.result().tensors.items()
    ]
