"""The files that a deployment names, as the process that opens them would find them."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from moorage.formats.words import Source, Word, is_secret, spelled, unset
from moorage.spec.document import read_bytes
from moorage.spec.findings import Code, InputError, Location, error


def read_text(path: Path) -> Word:
    try:
        text = read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        message = f"{path} is not UTF-8 text"
        raise InputError(
            error(Code.FILE_UNREADABLE, message, "save it as UTF-8", location=Location(str(path)))
        ) from None
    return Word(text, 1, Source(str(path), tuple(text.split("\n"))))


def from_environment(name: str) -> str | None:
    """How the user gives a variable that the files leave open. A secret is never read, so it cannot be shown."""
    return unset(name) if is_secret(name) and name in os.environ else os.environ.get(name)


@dataclass(frozen=True)
class Files:
    folder: Path | None = None
    """Where relative paths start. None inside a container, which has only what is mounted."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    given: Mapping[str, Word] = field(default_factory=dict)
    """Files whose text is part of the deployment: a ConfigMap's, or a here-document's."""

    def here(self, name: str) -> Path | None:
        """The path on this machine, whether or not anything is there."""
        if self.folder:
            return self.folder / os.path.expanduser(name)  # noqa: PTH111  Path.expanduser raises for an unknown user.
        name = posixpath.normpath(name)
        for target in sorted(self.mounts, key=len, reverse=True):
            if name == target or name.startswith(f"{target}/"):
                return self.mounts[target] / name[len(target) :].lstrip("/")
        return None

    def read(self, name: str) -> Word | None:
        if given := self.given.get(posixpath.normpath(name)):
            return given
        path = self.here(name)
        return read_text(path) if path and os.path.isfile(path) else None  # noqa: PTH113  Never raises.

    def with_text(self, name: str, text: Word) -> "Files":
        return replace(self, given={**self.given, posixpath.normpath(name): text})

    def with_mount(self, target: str, path: Path | None) -> "Files":
        return replace(self, mounts={**self.mounts, posixpath.normpath(target): path}) if path else self


def variables_in(file: Word | None) -> dict[str, Word]:
    """The `NAME=value` lines of an env file."""
    found = {}
    for number, line in enumerate(file.text.split("\n") if file else (), 1):
        match = re.fullmatch(r"""\s*(?:export\s+)?(\w+)\s*=\s*(?:"([^"]*)".*|'([^']*)'.*|(.*))""", line)
        if file and match:
            value = match[2] or match[3] or (match[4] or "").partition(" #")[0].strip()
            found[match[1]] = Word(value, number, file.source)
    return found


def not_here(what: str, name: Word) -> InputError:
    message = f"{what} {spelled(name.text)} is not here"
    advice = "run Moorage where the file is, or write its settings into the deployment"
    return InputError(error(Code.FILE_UNREADABLE, message, advice, location=name.at()))
