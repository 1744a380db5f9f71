"""Checking: reads another tool's deployment and its models, and hands them to the rules."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

from moorage.formats.form import Deployment, Skipped
from moorage.formats.judging.fit import as_run
from moorage.formats.judging.server import Server, model_config, model_keys
from moorage.formats.judging.verdict import Check, judge
from moorage.formats.reading import read_command, read_files
from moorage.formats.sources import folder_not_here, is_gguf, source_of
from moorage.runtime.installed import installed_engines
from moorage.sizing.hub import read_model
from moorage.sizing.profiles import NEWEST_VLLM, profile_for
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import Finding, InputError

READERS = 8
FilePath = str | os.PathLike[str]


def check(
    files: FilePath | Iterable[FilePath],
    cluster: Cluster | None = None,
    *,
    engine_version: str | None = None,
    folders: Mapping[str, str] | None = None,
) -> Check:
    """Judge the deployment in `files` as its own tool would run it on `cluster`. Nothing in them is run.

    Without a cluster, what needs hardware is listed in `skipped`. `engine_version` overrides the vLLM release that
    the files imply. `folders` maps a model folder that is not on this machine to the model that it holds.
    A deployment that cannot run has the verdict `fails`; input that cannot be read raises `InputError`.
    """
    return _check(read_files(paths_of(files)), cluster, engine_version, folders or {})


def check_command(
    words: Sequence[str], cluster: Cluster | None, engine_version: str | None, folders: Mapping[str, str]
) -> Check:
    return _check(read_command(words), cluster, engine_version, folders)


def paths_of(files: FilePath | Iterable[FilePath]) -> list[Path]:
    return [Path(files)] if isinstance(files, str | os.PathLike) else list(map(Path, files))


def _check(deployment: Deployment, cluster: Cluster | None, version: str | None, folders: Mapping[str, str]) -> Check:
    installed = cache(lambda: installed_engines(Config(models={})).get("vllm"))
    on_host = {id(engine) for each in deployment.containers() if each.platform == "host" for engine in each.engines}
    servers, skipped, problems = {}, [], list[Finding]()
    for engine in {id(engine): engine for engine in deployment.engines()}.values():
        release = version or engine.version
        if not release:
            release = (installed() if id(engine) in on_host else None) or NEWEST_VLLM
            skipped.append(
                Skipped(f"any release of vLLM but {release}", "the deployment names none; pass --engine-version")
            )
        try:
            model = model_config(engine, model_keys(engine) | {"model": source_of(engine, folders)})
            servers[id(engine)] = Server(engine, model, profile_for("vllm", release))
        except InputError as unreadable:
            problems += unreadable.findings
    if not problems:
        servers, problems = _with_shapes(servers, skipped)
    if problems:
        raise InputError(*{(each.message, each.location): each for each in problems}.values())
    return judge(replace(deployment, skipped=(*deployment.skipped, *skipped)), servers, cluster)


def _with_shapes(servers: dict[int, Server], skipped: list[Skipped]) -> tuple[dict[int, Server], list[Finding]]:
    """Each model is read once, and all that cannot be are reported together."""
    sized = {key: server for key, server in servers.items() if not is_gguf(server.engine)}
    skipped += [
        Skipped(f"{server.name}: its weights and memory", "Moorage does not read GGUF")
        for key, server in servers.items()
        if key not in sized
    ]
    distinct = {_identity(server): server for server in sized.values()}
    with ThreadPoolExecutor(READERS) as readers:
        shapes = dict(zip(distinct, readers.map(_shape_of, distinct.values()), strict=True))
    problems = [finding for shape in shapes.values() if isinstance(shape, InputError) for finding in shape.findings]
    for key, server in sized.items():
        if isinstance(shape := shapes[_identity(server)], ModelShape):
            servers[key] = as_run(server, shape)
    return servers, problems


def _identity(server: Server) -> str:
    return server.model.model_dump_json(include={"model", "revision", "hf_overrides"})


def _shape_of(server: Server) -> ModelShape | InputError:
    if missing := folder_not_here(server.engine, server.model.source):
        return InputError(missing)
    try:
        return read_model(server.model)
    except InputError as unreadable:
        return InputError(
            *(
                replace(
                    each,
                    model=server.name,
                    location=each.location if each.location.file else server.engine.locate("model"),
                )
                for each in unreadable.findings
            )
        )
