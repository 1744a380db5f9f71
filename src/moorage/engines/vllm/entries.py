"""The entries of `engine_args`, each read by the kind of flag that it names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from moorage.engines.flags import words_for
from moorage.engines.vllm.names import Match, dashed, is_listed, listed_names, matches
from moorage.spec.engine_args import flag_name
from moorage.spec.installation import Flag, Names

_SWITCH_VALUES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0", "none", ""), False),
}
_LOOKS_LIKE_SWITCH = re.compile(r"(no_)?(enable|disable)_.*")


class Entry(NamedTuple):
    name: str
    """The option's full name, with underscores."""
    fields: tuple[str, ...]
    """Those of `option.field.field`."""
    value: Any
    flag: Flag | None
    """None for one that the table lacks, such as a plugin's."""


def switch_value(value: object) -> bool | None:
    """None for a value that means neither on nor off."""
    return _SWITCH_VALUES.get(str(value).strip().lower())


def flag_for(key: str, names: Names) -> str:
    """The flag that a key stands for. A key has no dashes to tell a short form from a long one."""
    name = dashed(flag_name(key))
    if [match.spelling for match in matches(f"-{name}", names)] == [f"-{name}"]:
        return f"-{name}"
    return f"--{name}"


def entries_of(engine_args: Mapping[str, Any], version: str) -> Iterator[Entry]:
    for key, value in engine_args.items():
        if value is None:
            continue
        name, fields, is_on = flag_name(key), tuple(key.split(".")[1:]), switch_value(value)
        if match := _match(key, version):
            name, negates, is_switch = flag_name(match.flag.spellings[0]), match.negates, match.flag.switch
        else:
            is_switch = isinstance(value, bool) or bool(_LOOKS_LIKE_SWITCH.fullmatch(name))
            negates = is_switch and is_on is not None and name.startswith("no_")
            name = name.removeprefix("no_") if negates else name
        if is_switch and not fields and is_on is not None:
            value = is_on != negates
        yield Entry(name, fields, value, match.flag if match else None)


def _match(key: str, version: str) -> Match | None:
    """What looks like an abbreviation may be a whole flag of a release that the table lacks."""
    names = listed_names(version)
    written = flag_for(key, names)
    found = matches(written, names)
    return found[0] if len(found) == 1 and (found[0].spelling == written or is_listed(version)) else None


def words_of(engine_args: Mapping[str, Any], version: str) -> Iterator[str]:
    for name, fields, value, flag in entries_of(engine_args, version):
        if flag and not flag.switch and not fields and isinstance(value, bool):
            value = str(value).lower()
        # A switch with no negation is off when it is left out.
        if not (flag and flag.switch and value is False and not flag.negations):
            yield from words_for({".".join((name, *fields)): value})
