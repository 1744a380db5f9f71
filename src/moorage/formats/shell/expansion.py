"""What a word becomes: quotes, variables, arrays and arithmetic. A command's output stays a gap."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from moorage.formats.files import from_environment
from moorage.formats.shell.arithmetic import calculate
from moorage.formats.shell.tokens import UnclosedError, end_of
from moorage.formats.words import COMPUTED, EVERY_GPU, Word, gaps_in, unset
from moorage.spec.document import MAX_FILE_BYTES
from moorage.spec.findings import Code, InputError, error

MAX_ITEMS = 4096
MAX_PATTERN_TEXT = 512
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?!$])", re.A)
_BRACED = re.compile(
    r"(?P<lead>[#!]?)(?P<name>\w+|[@*#])(?:\[(?P<index>[^]]*)\])?(?P<op>:?[-=+?]|##?|%%?|//?)?(?P<rest>.*)", re.S
)
_LITERAL = re.compile(r"""[^\\'"`$]+""")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_COUNTS_ITEMS = re.compile(r"\s*echo ([^|]*)\|\s*(tr ['\"]?,[^|]*\|\s*wc -[lw]|awk -F ?['\"]?,[^|]*NF[^|]*)\s*")
_BREAK = None
"""Among a word's pieces, the end of one field."""
Piece = Word | None


@dataclass
class Variables:
    values: dict[str, list[Word]] = field(default_factory=dict)
    """A plain variable is an array of one. `@` holds the arguments."""
    exported: set[str] = field(default_factory=set)

    def copy(self) -> "Variables":
        return Variables(dict(self.values), set(self.exported))

    def environment(self) -> dict[str, Word]:
        return {name: values[0] for name, values in self.values.items() if name in self.exported and values}

    def fields(self, word: Word) -> list[Word]:
        if span := re.fullmatch(r"\{(\d{1,3})\.\.(\d{1,3})\}", word.text):
            return [word.saying(str(number)) for number in range(int(span[1]), int(span[2]) + 1)]
        fields: list[list[Word]] = [[]]
        for piece in self._bounded(word, quoted=False):
            if piece is _BREAK:
                fields.append([])
            else:
                fields[-1].append(piece)
        return [pieces[0].saying("".join(piece.text for piece in pieces)) for pieces in fields if pieces]

    def text(self, word: Word, *, quoted: bool = False) -> str:
        """As in an assignment, where nothing is split."""
        return "".join(" " if piece is _BREAK else piece.text for piece in self._bounded(word, quoted))

    def _bounded(self, word: Word, quoted: bool) -> Iterator[Piece]:
        size = 0
        try:
            for count, piece in enumerate(self._pieces(word, quoted)):
                size += len(piece.text) if piece else 0
                if size > MAX_FILE_BYTES or count > 4 * MAX_ITEMS:
                    raise InputError(error(Code.LIMIT_EXCEEDED, "this word expands without end", location=word.at()))
                yield piece
        except UnclosedError as unclosed:
            raise InputError(error(Code.INVALID_INPUT, f"a {unclosed} is never closed", location=word.at())) from None

    def _pieces(self, word: Word, quoted: bool) -> Iterator[Piece]:
        text, position = word.text, 0
        while position < len(text):
            match = _LITERAL.match(text, position) or _NAME.match(text, position)
            end = (
                match.end()
                if match
                else position + 1
                if quoted and text.startswith(("'", '"', "$'"), position)
                else end_of(text, position)
            )
            yield from self._part(word.saying(text[position:end]), quoted)
            position = end

    def _part(self, part: Word, quoted: bool) -> Iterator[Piece]:
        text = part.text
        if text[0] == "\\":
            kept = text if quoted and text[1:] not in '$`"\\' else text[1:]
            yield from [] if text == "\\\n" else [part.saying(kept)]
        elif len(text) == 1 or text[0] not in "'\"`$":
            yield part
        elif text[0] == "'" or text == '""':
            yield part.saying(text[1:-1])
        elif text.startswith("$'"):
            yield part.saying(re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text[2:-1]))
        elif text[0] == '"':
            yield from self._pieces(part.saying(text[1:-1]), quoted=True)
        else:
            for position, value in enumerate(self._values(part)):
                yield from [_BREAK] * bool(position)
                yield from [value] if quoted else _split(value)

    def _values(self, part: Word) -> list[Word]:
        text = part.text
        if text.startswith("$(("):
            return [part.saying(self.calculate(part.saying(text[3:-2])))]
        if text.startswith(("$(", "`")):
            return [part.saying(self._output(part.saying(text[1 + (text[0] == "$") : -1])))]
        match = _BRACED.fullmatch(text[2:-1] if text.startswith("${") else text[1:])
        if not match or (match["rest"] and not match["op"]):
            return [part.saying(COMPUTED)]
        found = self._lookup(match["name"], match["index"], part)
        if match["lead"]:
            return [part.saying(each) for each in _measured(match["lead"], match["index"], found)]
        if match["op"]:
            return self._operated(match["name"], found, match["op"], part.saying(match["rest"]))
        return [part.saying(unset(match["name"]))] if found is None else found

    def calculate(self, expression: Word) -> str:
        def value_of(name: re.Match[str]) -> str:
            found = self._lookup(name[0], None, expression)
            return found[0].text if found else unset(name[0])

        text = self.text(expression)
        text = text if gaps_in(text) else re.sub(r"\b[A-Za-z_]\w*", value_of, text)
        return unset(gaps[0]) if (gaps := gaps_in(text)) else calculate(text)

    def _lookup(self, name: str, index: str | None, at: Word) -> list[Word] | None:
        arguments = self.values.get("@", [])
        if name in ("@", "*"):
            return arguments
        if name == "#":
            return [at.saying(str(len(arguments)))]
        if name.isascii() and name.isdigit() and name != "0":
            return arguments[int(name[:4]) - 1 :][:1] or None
        if name not in self.values:
            given = from_environment(name)
            return [] if index in ("@", "*") else None if given is None else [at.saying(given)]
        if index in ("@", "*"):
            return self.values[name]
        position = self.calculate(at.saying(index)) if index else "0"
        return (self.values[name][int(position) :][:1] or None) if position.isdigit() else [at.saying(COMPUTED)]

    def _operated(self, name: str, found: list[Word] | None, operator: str, rest: Word) -> list[Word]:
        missing = not found or (operator[0] == ":" and not found[0].text)
        if operator[-1] == "+":
            return [rest.saying("" if missing else self.text(rest))]
        if operator[-1] in "-=" and missing:
            default = [rest.saying(self.text(rest))]
            self.values |= {name: default} if operator[-1] == "=" else {}
            return default
        if not found:
            return [rest.saying(unset(name))]
        return found if operator[-1] in "-=?" else [rest.saying(_trimmed(found[0].text, operator, self.text(rest)))]

    def _output(self, command: Word) -> str:
        """The few commands whose output follows from their words."""
        if re.search(r"nvidia-smi.*(wc -l|grep -c|gpu=count)|device_count\(\)", command.text):
            return EVERY_GPU
        if listed := _COUNTS_ITEMS.fullmatch(command.text):
            items = self.text(command.saying(listed[1]))
            return items if gaps_in(items) else str(items.count(",") + 1)
        match = re.fullmatch(r"\s*(hostname|seq|basename)(?: ([^|;&]*))?", command.text)
        program, arguments = (match[1], self.text(command.saying(match[2] or "")).split()) if match else ("", [])
        if program == "hostname" and not arguments and self.values.get("HOSTNAME"):
            return self.values["HOSTNAME"][0].text
        if program == "seq" and re.fullmatch(r"(\d{1,3} )?\d{1,3}", " ".join(arguments)):
            return " ".join(map(str, range(int(arguments[0]) if arguments[1:] else 1, int(arguments[-1]) + 1)))
        return arguments[0].rpartition("/")[2] if program == "basename" and len(arguments) == 1 else COMPUTED


def _split(value: Word) -> Iterator[Piece]:
    for piece in filter(None, re.split(r"(\s+)", value.text)):
        yield _BREAK if piece.isspace() else value.saying(piece)


def _measured(lead: str, index: str | None, found: list[Word] | None) -> list[str]:
    if index not in ("@", "*"):
        return [COMPUTED]
    return [str(len(found or ()))] if lead == "#" else [str(position) for position in range(len(found or ()))]


def _trimmed(text: str, operator: str, pattern: str) -> str:
    if gaps_in(text) or len(text) > MAX_PATTERN_TEXT:
        return text
    if operator[0] == "/":
        old, _, new = pattern.partition("/")
        return text.replace(old, new, -1 if operator == "//" else 1) if old else text
    cuts = list(range(len(text) + 1))[:: 1 if operator in ("#", "%%") else -1]
    if operator[0] == "#":
        return next((text[cut:] for cut in cuts if fnmatchcase(text[:cut], pattern)), text)
    return next((text[:cut] for cut in cuts if fnmatchcase(text[cut:], pattern)), text)
