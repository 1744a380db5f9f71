"""Loading moorage.yaml: variables, relative paths, and the names that clients send."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moorage.spec.config import Config
from moorage.spec.document import Document, KeyPath, Origin, plain_key, read_bytes, read_document
from moorage.spec.findings import Code, Finding, InputError, error

_VARIABLE = re.compile(r"(?P<escape>\$?)\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")


def load_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> Config:
    """Read moorage.yaml, or a mapping of the same shape. Raises `InputError` with every error in it."""
    if isinstance(source, Mapping):
        document, folder = Document(source), Path.cwd()
    else:
        document, folder = read_document(Path(source)), Path(source).absolute().parent
    resolver = _Resolver(document.origin, folder)
    data = resolver.resolve(document.data, ())
    problems = (*document.problems, *resolver.problems, *name_problems(data, document.origin))
    return Config.from_document(replace(document, data=data, problems=problems))


class _Resolver:
    """Fills in `${NAME}`, and anchors paths at the file's folder so that it reads the same from anywhere."""

    def __init__(self, origin: Origin, folder: Path) -> None:
        self._origin = origin
        self._folder = folder
        self.problems: list[Finding] = []

    def resolve(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, Mapping):
            return {key: self.resolve(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.resolve(inner, (*path, index)) for index, inner in enumerate(value)]
        if not isinstance(value, str):
            return value
        text = _VARIABLE.sub(lambda match: self._variable(match, path), value)
        match [plain_key(str(key)) for key in path]:
            case ["models", _, "model" | "tokenizer"] | ["models", _, "adapters", _]:
                return self._folder_or_name(text)
            case ["engines", "vllm", "command"] if "/" in text:
                return str(self._anchored(text))
            case ["models", _, "chat_template"] if "{" not in text:
                return self._template_in(text, path)
        return text

    def _variable(self, match: re.Match[str], path: KeyPath) -> str:
        if match["escape"]:
            return match[0][1:]
        value = os.environ.get(match["name"])
        if match["default"] is not None:
            return value or match["default"]
        if value is None:
            advice = f"export {match['name']}, or write ${match[0]} to mean the text itself"
            self._complain(Code.INVALID_INPUT, f"the variable {match['name']} is not set", advice, path)
        return match[0] if value is None else value

    def _folder_or_name(self, text: str) -> str:
        name = text.strip()
        is_folder = name.startswith((".", "~")) or ("/" in name and os.path.isdir(self._anchored(name)))  # noqa: PTH112
        return str(self._anchored(name)) if is_folder else text

    def _template_in(self, file: str, path: KeyPath) -> str:
        try:
            return read_bytes(self._anchored(file)).decode("utf-8-sig").replace("\r\n", "\n")
        except (InputError, ValueError) as cause:
            problem = cause.findings[0].message if isinstance(cause, InputError) else f"{file} is not UTF-8 text"
            self._complain(Code.FILE_UNREADABLE, problem, "chat_template is a Jinja template, or its file", path)
            return file

    def _anchored(self, text: str) -> Path:
        return self._folder / os.path.expanduser(text)  # noqa: PTH111  Path.expanduser raises for an unknown user.

    def _complain(self, code: Code, message: str, advice: str, path: KeyPath) -> None:
        self.problems.append(error(code, message, advice, location=self._origin.locate(*path)))


def name_problems(data: Any, origin: Origin) -> Iterator[Finding]:
    """Looks at the raw data, so that these errors come out together with the schema's."""
    models = _entry(data, "models")
    if not isinstance(models, Mapping):
        return
    if not models:
        yield error(Code.INVALID_INPUT, "models: name at least one", location=origin.locate("models"))
    owners: dict[str, str] = {}
    claims = [(name, name, ()) for name in models] + [
        (other, name, (key,))
        for name in models
        for key in ("aliases", "adapters")
        for other in _names(models[name], key)
    ]
    for claimed, owner, keys in claims:
        name = str(claimed).strip()
        if name in owners:
            message = f"the name {name!r} already leads to the model {owners[name]!r}"
            yield error(Code.INVALID_INPUT, message, location=origin.locate("models", owner, *keys))
        owners.setdefault(name, owner)


def _entry(section: Any, key: str) -> Any:
    entries = section.items() if isinstance(section, Mapping) else ()
    return next((value for name, value in entries if plain_key(str(name)) == key), None)


def _names(model: Any, key: str) -> list[Any]:
    value = _entry(model, key)
    if value is None:
        return []
    return list(value) if isinstance(value, Mapping | list) else [value]
