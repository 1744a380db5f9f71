"""`${NAME}` in Moorage's own files, filled in from the environment."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from moorage.spec.document import Document, KeyPath, TextBudget, map_values
from moorage.spec.findings import Code, Finding, Location, error, warning
from moorage.spec.secrets import looks_like_a_key

_VARIABLE = re.compile(r"(?P<escape>\$?)\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")
_OTHER_BRACES = re.compile(r"\$\{ *[A-Za-z_][^{}]{0,200}\}")
_NO_BRACES = re.compile(r"(?<![\w$])(?:\$\(?|%(?=\w+%))([A-Z_][A-Z0-9_]+)\b[)%]?")
_ADVICE = "write ${NAME} or ${NAME:-default}"


def expand_variables(document: Document) -> Document:
    """Fills in `${NAME}` and `${NAME:-default}` in every value, and notes in the origin what each value drew on."""
    origin, budget = document.origin, TextBudget()
    problems: list[Finding] = []
    drawn: dict[KeyPath, dict[str, str]] = {}

    @cache  # An alias repeats its text.
    def filled(text: str) -> tuple[str, dict[str, str], set[str]]:
        used: dict[str, str] = {}
        unset: set[str] = set()
        own_budget = TextBudget()

        def value_of(match: re.Match[str]) -> str:
            if match["escape"]:
                return match[0][1:]
            name, default = match["name"], match["default"]
            value = os.environ.get(name)
            if value is None and default is None:
                unset.add(name)
                return match[0]
            used[name] = value or default or ""
            own_budget.spend(len(used[name]), Location(origin.file))
            return used[name]

        closed, rest = _up_to_last_brace(text)
        return _VARIABLE.sub(value_of, closed) + rest, used, unset

    def expand(value: object, path: KeyPath) -> object:
        if not isinstance(value, str):
            return value
        text, used, unset = filled(value)
        budget.spend(len(text), Location(origin.file))
        if used:
            drawn[path] = used
        problems.extend(_not_set(name, origin.locate(*path), origin.secret) for name in sorted(unset)[:10])
        return text

    data = map_values(document.data, expand)
    return Document(data, replace(origin, variables=drawn), (*document.problems, *problems))


def _up_to_last_brace(text: str) -> tuple[str, str]:
    """No variable ends past it, and searching there would take quadratic time."""
    end = text.rfind("}") + 1
    return text[:end], text[end:]


def _not_set(name: str, location: Location, secret: bool) -> Finding:
    if secret and looks_like_a_key(name):
        return error(Code.INVALID_INPUT, "this variable is not set", "write a key without ${ and }", location=location)
    advice = f"export {name}, or write $${{{name}}} to mean the text itself"
    return error(Code.INVALID_INPUT, f"the variable {name} is not set", advice, location=location)


def not_filled_in(written: object, location: Location, *, refuse: bool = False) -> Iterator[Finding]:
    """For a value that names a variable as another tool would. With `refuse`, a sure case is an error."""
    closed, rest = _up_to_last_brace(written if isinstance(written, str) else "")
    text = _VARIABLE.sub(" ", closed) + rest
    if _OTHER_BRACES.search(text):
        message = "this form of ${...} is not filled in, so the text itself would be the value"
        yield (error if refuse else warning)(Code.INVALID_INPUT, message, _ADVICE, location=location)
    elif any(match[0] == text or match[1] in os.environ for match in _NO_BRACES.finditer(text)):
        message = "this looks like a variable, but it is taken as text"
        yield warning(Code.INVALID_INPUT, message, _ADVICE, location=location)
