"""Importing: another tool's deployment as the text of a moorage.yaml. It reads no model and needs no hardware."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moorage.formats.detect import is_command
from moorage.formats.importing.text import config_text
from moorage.formats.reading import read_command, read_files
from moorage.spec.findings import Report


@dataclass(frozen=True)
class Imported(Report):
    text: str


def import_deployment(targets: Sequence[str], folders: Mapping[str, str]) -> Imported:
    """`targets` are files, or the words of one command. Raises `InputError`."""
    deployment = read_command(targets) if is_command(targets) else read_files(list(map(Path, targets)))
    return Imported((), config_text(deployment, folders))
