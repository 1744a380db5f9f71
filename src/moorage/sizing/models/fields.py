"""Checked access to a model's JSON files, which anyone may have written."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

MAX_WIDTH = 2**22
MAX_LAYERS = 1024


class FieldError(ValueError):
    def __init__(self, path: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(path)} {problem}")
        self.path, self.problem = path, problem

    def in_unknown_family(self, model_type: str) -> "FieldError":
        """The file may be sound, and merely use other names or forms."""
        family = f"the model type {model_type!r:.40}" if model_type else "a model with no model_type"
        return FieldError(self.path, f"{self.problem}\nMoorage does not know {family}, so it needs a Llama's fields.")


@dataclass(frozen=True)
class Fields:
    """A JSON object. Null counts as left out, and of several names for a field the first one given wins."""

    data: Mapping[str, Any]
    path: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    by_layer: bool = False
    """A count may be a list with one for each layer, of which the largest is taken."""

    def count(self, *names: str, default: int | None = None, least: int = 1, most: int = MAX_WIDTH) -> int:
        name, value = self._first(names)
        if value is None:
            if default is None:
                raise self.error(name, "is missing")
            return default
        if self.by_layer and isinstance(value, list) and {type(each) for each in value} == {int}:
            value = max(value)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(name, f"must be a whole number from {least:,} to {most:,}, not {value!r:.40}")
        return int(value)

    def optional_count(self, *names: str, most: int = MAX_WIDTH) -> int:
        """0 when left out."""
        return self.count(*names, default=0, least=0, most=most)

    def number(self, *names: str, default: float) -> float:
        name, value = self._first(names)
        if value is not None and (type(value) not in (int, float) or not 0 < value <= MAX_WIDTH):
            raise self.error(name, f"must be a number above 0 and up to {MAX_WIDTH:,}, not {value!r:.40}")
        return default if value is None else float(value)

    def flag(self, *names: str, default: bool = False) -> bool:
        name, value = self._first(names)
        if value not in (None, True, False):
            raise self.error(name, f"must be true or false, not {value!r:.40}")
        return default if value is None else bool(value)

    def text(self, *names: str) -> str:
        """Empty when left out."""
        name, value = self._first(names)
        if not isinstance(value, str | None):
            raise self.error(name, f"must be text, not {value!r:.40}")
        return value or ""

    def texts(self, *names: str) -> list[str]:
        return self._list(names, str, "names")

    def counts(self, *names: str) -> list[int]:
        return self._list(names, int, "whole numbers")

    def section(self, *names: str) -> "Fields":
        """Empty when left out."""
        name, value = self._first(names)
        if not isinstance(value, Mapping | None):
            raise self.error(name, f"must be an object, not {value!r:.40}")
        return Fields(value or {}, (*self.path, name))

    def changed(self, values: Mapping[str, Any]) -> "Fields":
        return replace(self, data={**self.data, **values})

    def error(self, name: str, problem: str) -> FieldError:
        return FieldError((*self.path, name), problem)

    def _list(self, names: tuple[str, ...], kind: type, described: str) -> list[Any]:
        name, value = self._first(names)
        if not isinstance(value, list | None) or any(type(item) is not kind for item in value or ()):
            raise self.error(name, f"must be a list of {described}, not {value!r:.40}")
        return value or []

    def _first(self, names: tuple[str, ...]) -> tuple[str, Any]:
        given = ((name, source.get(name)) for source in (self.data, self.defaults) for name in names)
        return next(((name, value) for name, value in given if value is not None), (names[0], None))
