"""Which tool a file was written for, and so which reader it goes to."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moorage.formats.files import Files, read_text
from moorage.formats.form import Deployment, joined
from moorage.formats.readers import compose, kubernetes, ray_llm, ray_serve, vllm
from moorage.formats.readers.script import read_commands
from moorage.formats.shell.walk import commands_in, commands_of
from moorage.formats.tree import Tree, trees_in
from moorage.formats.words import Word
from moorage.spec.findings import Code, Finding, InputError, Location, error

_HELM = re.compile(r"\{\{[^{}\n]{0,200}?(\.(Values|Release|Chart)\b|\b(include|template) \")")
_YAML_START = re.compile(r"""(?:[ \t]*(?:#[^\n]*)?\n)*(?:---|[\w.<-]+:(\s|$)|\{\s*["\w]+:|\{\{)""")
_COMMANDS = {
    "OpenLLM": re.compile(r"\bopenllm\s+start\b"),
    "Docker": re.compile(r"\b(docker|podman|nerdctl)\s+(container\s+)?run\b"),
    "vLLM": re.compile(r"\bvllm(\s+serve\b|\.entrypoints\b)"),
}
_DOCUMENTS = {
    "Kubernetes": kubernetes.is_manifest,
    "Compose": compose.is_compose,
    "Ray Serve": lambda document: ray_serve.is_serve_file(document) or ray_serve.is_llm_config(document),
    "ray-llm": ray_llm.is_model_file,
    "vLLM": vllm.is_config,
}
_READS = (
    "Moorage reads shell scripts that run vllm serve, docker run or openllm start; vLLM's config files; "
    "Compose files; Kubernetes manifests; and the files of Ray Serve and ray-llm"
)


def tool_of(path: Path) -> str | None:
    """The name of the tool whose file this is. None for a moorage.yaml, and for what cannot be read."""
    try:
        text = read_text(path)
        if not _is_yaml(path, text):
            return next((tool for tool, command in _COMMANDS.items() if command.search(text.text)), None)
        if _is_helm(text):
            return "Helm"
        documents = [document for document in trees_in(text) if not document.has("models")]
        return next((tool for tool, owns in _DOCUMENTS.items() if any(map(owns, documents))), None)
    except (InputError, ValueError):  # The second is for a path that holds a NUL.
        return None


def read_files(paths: Sequence[Path]) -> Deployment:
    """Raises `InputError` unless they hold some deployment."""
    parts, manifests, problems = [], [], list[Finding]()
    for path in dict.fromkeys(paths):
        files = Files(path.parent)
        try:
            text = read_text(path)
            documents = _documents(text) if _is_yaml(path, text) else None
            manifests += [(each, files) for each in documents or () if kubernetes.is_manifest(each)]
            parts.append(_read(text, documents, files))
        except InputError as unreadable:
            problems += unreadable.findings
    if problems:
        raise InputError(*problems)
    found = _without_repeats(joined([*parts, kubernetes.read_manifests(manifests)]))
    return _required(found, ", ".join(map(str, paths)), Location(str(paths[0])) if paths else Location())


def read_command(words: Sequence[str]) -> Deployment:
    """One word that holds a whole command line is read as a shell would read it."""
    files = Files(Path())
    if len(words) == 1:
        commands = commands_in(Word(words[0]), files)
    else:
        commands = commands_of([Word(word) for word in words], files)
    return _required(read_commands(commands), "the command", Location())


def _is_yaml(path: Path, text: Word) -> bool:
    suffix = path.suffix.lower()
    is_script = suffix in (".sh", ".bash") or text.text.startswith("#!")
    return suffix in (".yaml", ".yml", ".json") or (not is_script and bool(_YAML_START.match(text.text)))


def _is_helm(text: Word) -> re.Match[str] | None:
    return _HELM.search(re.sub(r"(?m)^[ \t]*#.*$", "", text.text))


def _documents(text: Word) -> list[Tree]:
    if tag := _is_helm(text):
        where = Location(text.source.file, tag.string.count("\n", 0, tag.start()) + 1)
        raise InputError(_needs_rendering("a Helm template, whose values are not filled in", where))
    return trees_in(text)


def _needs_rendering(what: str, where: Location) -> Finding:
    advice = "render it first, and give Moorage the result: helm template RELEASE CHART -f values.yaml > rendered.yaml"
    return error(Code.INVALID_INPUT, f"{where.file} is {what}", advice, location=where)


def _read(text: Word, documents: list[Tree] | None, files: Files) -> Deployment:
    if documents is None:
        if re.search(r"(?m)^(import \w|from [\w.]+ import |FROM \S+)", text.text) and not text.text.startswith(
            "#!/bin"
        ):
            raise InputError(
                _no_deployment(
                    str(text.source.file), text.at(), "It is a program or a Dockerfile, and Moorage runs neither."
                )
            )
        return read_commands(commands_in(text, files))
    return joined(_read_document(each, files) for each in documents if not kubernetes.is_manifest(each))


def _read_document(document: Tree, files: Files) -> Deployment:
    file = str(document.origin.file)
    if compose.is_compose(document):
        return compose.read_compose(document, files)
    if ray_serve.is_serve_file(document):
        return ray_serve.read_serve(document, files)
    if ray_serve.is_llm_config(document):
        return Deployment(applications=(ray_serve.read_llm_config(document, files),))
    if ray_llm.is_model_file(document):
        return Deployment(applications=(ray_llm.read_model(document, files),))
    if vllm.is_config(document):
        return vllm.read_config(document, files)
    if document.has("models"):
        message = f"{file} is Moorage's own kind of file"
        raise InputError(error(Code.INVALID_INPUT, message, f"run: moorage plan {file}", location=Location(file)))
    if document.has("servingEngineSpec", "replicaCount", "fullnameOverride"):
        raise InputError(_needs_rendering("the values of a Helm chart", Location(file)))
    if document.has("nodes"):
        raise InputError(
            error(
                Code.INVALID_INPUT,
                f"{file} describes hardware",
                f"give it as --cluster {file}",
                location=Location(file),
            )
        )
    raise InputError(_no_deployment(file, document.location, ""))


def _without_repeats(found: Deployment) -> Deployment:
    """A model file that was given, and that a Serve file also names, counts once."""

    def identity(position: int) -> object:
        each = found.applications[position]
        return (
            (Path(each.location.file or "").resolve(), each.location.line)
            if each.tool != "hand-written" and each.location.path and "[" not in each.location.path
            else position
        )

    kept = {identity(position): each for position, each in enumerate(found.applications)}
    return replace(found, applications=tuple(kept.values()))


def _required(found: Deployment, what: str, where: Location) -> Deployment:
    if found.applications or any(found.engines()):
        return found
    raise InputError(
        _no_deployment(what, where, "\n".join(f"Not read: {each.what}, as {each.why}." for each in found.skipped))
    )


def _no_deployment(what: str, where: Location, detail: str) -> Finding:
    return error(Code.INVALID_INPUT, f"found no model server in {what}\n{detail}".strip(), _READS, location=where)


def is_command(words: Sequence[str]) -> bool:
    """Whether the words that the user gave are a command line, as opposed to the names of files."""
    if all(map(os.path.isfile, words)):
        return False
    first = words[0].rpartition("/")[2]
    is_program = not os.path.isfile(words[0]) and (
        " " in words[0] or "=" in words[0] or bool(re.fullmatch(r"[\w-]+|python[\d.]+", first))
    )
    return any(word.startswith("-") for word in words) or (is_program and (len(words) > 1 or " " in words[0]))
