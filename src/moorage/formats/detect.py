"""Which tool a file was written for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from moorage.formats.files import read_text
from moorage.formats.readers import compose, kubernetes, ray_llm, ray_serve, vllm
from moorage.formats.tree import trees_in
from moorage.formats.words import Word
from moorage.spec.findings import InputError

_HELM = re.compile(r"\{\{[^{}\n]{0,200}?(\.(Values|Release|Chart)\b|\b(include|template) \")")
_YAML_START = re.compile(r"""(?:[ \t]*+(?:#[^\n]*+)?\n)*+(?:---|[\w.<-]+:(\s|$)|\{\s*["\w]+:|\{\{)""")
_PROGRAM = re.compile(r"^(import \w|from [\w.]+ import |FROM \S)", re.M)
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


def tool_of(path: Path) -> str | None:
    """The name of the tool whose file this is. None for a moorage.yaml, and for what cannot be read."""
    try:
        text = read_text(path)
        if not is_yaml(path, text):
            return next((tool for tool, command in _COMMANDS.items() if command.search(text.text)), None)
        if helm_line(text):
            return "Helm"
        documents = [document for document in trees_in(text) if not document.has("models")]
        return next((tool for tool, owns in _DOCUMENTS.items() if any(map(owns, documents))), None)
    except (InputError, ValueError):  # The second is for a path that holds a NUL.
        return None


def is_yaml(path: Path, text: Word) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".json") or (
        not _is_script(path, text) and bool(_YAML_START.match(text.text))
    )


def is_program(path: Path, text: Word) -> bool:
    """Python, or a Dockerfile."""
    return not _is_script(path, text) and bool(_PROGRAM.search(text.text))


def _is_script(path: Path, text: Word) -> bool:
    return path.suffix.lower() in (".sh", ".bash") or bool(re.match(r"#!.{0,80}sh\b", text.text))


def helm_line(text: Word) -> int | None:
    """Where a template has its first gap. A chat template in a ConfigMap has braces too, but not Helm's words."""
    lines = enumerate(text.source.lines, 1)
    return next((number for number, line in lines if _HELM.search(line.partition("# ")[0])), None)


def is_command(words: Sequence[str]) -> bool:
    """Whether the words that the user gave are a command line, as opposed to the names of files."""
    if all(map(os.path.exists, words)):
        return False
    first = words[0]
    if len(words) == 1:
        return (" " in first and not re.search(r"^[^=]*\.(sh|ya?ml|json)$", first)) or " -" in first
    names_program = "=" in first or re.fullmatch(r"[\w-]+|python[\d.]+", first.rpartition("/")[2])
    return bool(names_program) or any(word.startswith("-") for word in words)
