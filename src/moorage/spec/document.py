"""A YAML file as plain data that remembers the line of every key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from moorage.spec.findings import Code, Finding, InputError, Location, error
from moorage.spec.units import KIB

MAX_FILE_BYTES = 512 * KIB
MAX_DEPTH = 32
MAX_VALUES = 20_000
"""Counted with aliases expanded, so that a small file cannot unfold into a huge one."""

KeyPath = tuple[str | int, ...]
_NO_CHARACTER = re.compile(r"[\0\ud800-\udfff]")
_PASTED = {
    "\n\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break spaces, which come with text copied from a web page",
    "```": "remove the ``` lines",
}
_YAML_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Origin:
    """Where values came from. The default is no file: flags, or a Python mapping."""

    file: str | None = None
    lines: Mapping[KeyPath, int] = field(default_factory=dict)

    def locate(self, *path: str | int) -> Location:
        """The line of a key or, when it was left out, of the nearest key above it."""
        above = [path[:length] for length in range(len(path), -1, -1)]
        line = next(filter(None, (self.lines.get(keys) or self._plain_lines.get(_plain(keys)) for keys in above)), None)
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
        return Location(self.file, line, dotted.removeprefix(".") or None)

    @cached_property
    def _plain_lines(self) -> dict[KeyPath, int]:
        return {_plain(path): line for path, line in self.lines.items()}


def plain_key(key: str) -> str:
    """`Max-Model-Len` and `max_model_len` are one key."""
    return key.strip().lower().replace("-", "_")


def _plain(path: KeyPath) -> KeyPath:
    return tuple(plain_key(key) if isinstance(key, str) else key for key in path)


@dataclass(frozen=True)
class Document:
    data: Any
    origin: Origin = field(default_factory=Origin)
    problems: tuple[Finding, ...] = ()
    """Errors that left the rest readable, to be reported along with those of the schema."""


def read_document(path: Path) -> Document:
    """Read a file that holds one YAML document."""
    first, *others = read_documents(path) or [Document(None, Origin(str(path)))]
    if others:
        message = "the file holds more than one YAML document"
        raise InputError(error(Code.INVALID_INPUT, message, "join them", location=others[0].origin.locate()))
    return first


def read_documents(path: Path) -> list[Document]:
    return parse_documents(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    here = Location(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as cause:
        raise InputError(error(Code.FILE_UNREADABLE, f"cannot read {path}: {cause.strerror}", location=here)) from cause
    if len(content) > MAX_FILE_BYTES:
        message = f"{path} is larger than the limit of {MAX_FILE_BYTES // KIB} KiB"
        raise InputError(error(Code.LIMIT_EXCEEDED, message, location=here))
    return content


def parse_documents(content: bytes | str, file: str) -> list[Document]:
    """The documents of a YAML text, less the empty ones."""
    try:
        yaml = YAML(typ="safe", pure=True)
        yaml.Composer = partial(_CountingComposer, file)  # type: ignore[assignment]
        documents = [_Flattener(file).document(root) for root in yaml.compose_all(content)]
    except MarkedYAMLError as cause:
        # The library's own text quotes the line, which may hold a secret.
        where = Location(file, cause.problem_mark.line + 1)
        started = f" ({cause.context} from line {cause.context_mark.line + 1})" if cause.context_mark else ""
        raw = content.encode(errors="replace") if isinstance(content, str) else content
        hints = [hint for mark, hint in _PASTED.items() if mark.encode() in raw]
        message = f"not valid YAML: {cause.problem}{started}"
        raise InputError(error(Code.INVALID_INPUT, message, *hints, location=where)) from None
    except YAMLError as cause:
        message = f"not a text file: {str(cause).splitlines()[0]}"
        raise InputError(error(Code.FILE_UNREADABLE, message, "save it as UTF-8", location=Location(file))) from None
    return [document for document in documents if document.data is not None]


class _CountingComposer(Composer):
    """Counts while it parses, so that a file past a limit is refused before the rest of it is read."""

    def __init__(self, file: str, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._file = file
        self._depth = self._values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._values = self._depth + 1, self._values + 1
        where = Location(self._file, self.parser.peek_event().start_mark.line + 1)
        _refuse_beyond_limits(self._depth - 1, self._values, where)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _refuse_beyond_limits(depth: int, values: int, where: Location) -> None:
    if depth > MAX_DEPTH:
        raise InputError(error(Code.LIMIT_EXCEEDED, f"nested deeper than the limit of {MAX_DEPTH}", location=where))
    if values > MAX_VALUES:
        message = f"more than the limit of {MAX_VALUES:,} keys and values, with aliases expanded"
        raise InputError(error(Code.LIMIT_EXCEEDED, message, location=where))


class Number(float):
    """A YAML float that keeps its spelling, for the keys that want text: `revision: 1.10`."""

    spelling: str


class _Flattener:
    """Turns YAML nodes into JSON-like data, noting lines and repeated keys."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._scalars = YAML(typ="safe", pure=True).constructor
        self._lines: dict[KeyPath, int] = {}
        self._problems: list[Finding] = []
        self._values = 0

    def document(self, root: Node) -> Document:
        self._lines[()] = root.start_mark.line + 1
        return Document(self._value(root, (), 0), Origin(self._file, self._lines), tuple(self._problems))

    def _value(self, node: Node, path: KeyPath, depth: int) -> Any:
        self._values += 1
        _refuse_beyond_limits(depth, self._values, self._at(node))
        if isinstance(node, MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, SequenceNode):
            self._lines |= {(*path, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._value(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        return self._scalar(node)

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for base in reversed(self._merged_into(node)):
            merged |= self._value(base, path, depth)
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                self._complain("a key must be plain text; quote a value that starts with { or [", key)
            elif key.value in own:
                self._complain(f"{key.value!r} is given twice, first on line {self._lines[*path, key.value]}", key)
            elif key.tag != f"{_YAML_TAG}merge":
                name = self._text(key)
                self._lines[*path, name] = key.start_mark.line + 1
                own[name] = self._value(value, (*path, name), depth)
        return merged | own

    def _merged_into(self, node: MappingNode) -> list[Node]:
        merges = [value for key, value in node.value if key.tag == f"{_YAML_TAG}merge"]
        bases = [base for merge in merges for base in (merge.value if isinstance(merge, SequenceNode) else [merge])]
        if all(isinstance(base, MappingNode) for base in bases):
            return bases
        self._complain("<< merges mappings only", merges[0])
        return []

    def _scalar(self, node: Node) -> Any:
        kind = str(node.tag).removeprefix(_YAML_TAG)
        if kind not in ("null", "bool", "int", "float"):
            return self._text(node)
        try:
            value = self._scalars.construct_object(node)
        except (ValueError, KeyError, IndexError):
            return node.value  # Tagged as what it is not, or too long for a number; the schema says what was expected.
        if kind == "float":
            value = Number(value)
            value.spelling = node.value
        return value

    def _text(self, node: Node) -> str:
        """JSON writes an emoji as two escapes, which YAML's parser leaves apart."""
        text: str = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if _NO_CHARACTER.search(text):
            self._complain("this text holds a NUL, or half of a surrogate pair; write the character itself", node)
        return _NO_CHARACTER.sub("?", text)

    def _complain(self, message: str, node: Node) -> None:
        self._problems.append(error(Code.INVALID_INPUT, message, location=self._at(node)))

    def _at(self, node: Node) -> Location:
        return Location(self._file, node.start_mark.line + 1)
