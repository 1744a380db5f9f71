"""Options as command-line words."""

import json
from collections.abc import Iterator, Mapping


def words_for(options: Mapping[str, object]) -> Iterator[str]:
    """`None` gives nothing, `True` and `False` a switch, a list several values, and a mapping JSON."""
    for key, value in options.items():
        name, dot, field = key.lstrip("-").partition(".")
        flag = name.lower().replace("_", "-") + dot + field
        if value is None:
            continue
        if isinstance(value, bool) and not field:
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list) and not field and not _takes_json_list(flag):
            yield from (f"--{flag}", *map(_text, value))
        elif _text(value).startswith("-"):
            yield f"--{flag}={_text(value)}"  # As a word of its own it would be read as an option.
        else:
            yield from (f"--{flag}", _text(value))


def _takes_json_list(flag: str) -> bool:
    return flag in ("allowed-origins", "allowed-methods", "allowed-headers")


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
