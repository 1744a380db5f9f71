"""The file of clients' keys. Any text in it may be a secret in the wrong place, so errors quote none of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from moorage.spec.document import Document, KeyPath, Origin, map_values, plain_path, read_document, values_in
from moorage.spec.findings import Code, Finding, InputError, Location, error, warning
from moorage.spec.schema import Count, Name, OneOrMany, Section, Version, joined_names, validate
from moorage.spec.secrets import looks_like_a_key
from moorage.spec.variables import expand_variables, not_filled_in

SHORTEST_SAFE_KEY = 12


def check_secret(secret: str) -> str:
    if not (secret.isascii() and secret.isprintable()) or " " in secret:
        raise ValueError("a key travels in a header, so it must be ASCII with no spaces")
    return secret


class Key(Section):
    key: Annotated[Name, AfterValidator(check_secret)] = Field(repr=False)
    models: Annotated[tuple[Name, ...], OneOrMany] | None = None
    """None allows every model."""
    requests_per_minute: Count | None = None


class KeyFile(Section):
    version: Version = 1
    keys: dict[Name, Key]


@dataclass(frozen=True)
class Keys:
    by_name: Mapping[str, Key]
    """The names are safe to show."""
    warnings: tuple[Finding, ...] = ()
    variables: frozenset[str] = frozenset()
    """The names of the variables that hold keys."""


def load_keys(path: Path) -> Keys:
    written = read_document(path, secret=True)
    document = expand_variables(replace(written, problems=(*written.problems, *_written_problems(written))))
    origin = document.origin
    keys = validate(KeyFile, replace(document, data=map_values(document.data, _empty_means_none))).keys
    if twins := list(_twins(keys, origin)):
        raise InputError(*twins)

    by_name, warnings = {}, list(document.problems)
    for position, (name, key) in enumerate(keys.items(), 1):
        shown = name
        if _is_secret(name, keys):
            shown = f"entry {position}"
            message = f"the name of {shown} looks like a key, so the access log will call it {shown}"
            advice = "name the entry after its holder, and put the secret under key"
            warnings.append(warning(Code.INVALID_INPUT, message, advice, location=origin.locate("keys", name)))
        by_name[shown] = key
        warnings += short_key(key.key, f"the key of {shown}", origin.locate("keys", name, "key"))
        warnings += joined_names(key.models or (), "models", origin.locate("keys", name, "models"))
    variables = {name for at, used in origin.variables.items() if plain_path(at)[2:] == ("key",) for name in used}
    return Keys(by_name, tuple(sorted(warnings, key=lambda each: each.location.line or 0)), frozenset(variables))


def short_key(secret: str, what: str, location: Location | None = None) -> Iterator[Finding]:
    if len(secret) < SHORTEST_SAFE_KEY:
        message = f"{what} has fewer than {SHORTEST_SAFE_KEY} characters, so it can be guessed"
        yield warning(Code.INVALID_INPUT, message, "make one with: openssl rand -hex 24", location=location)


def _written_problems(document: Document) -> Iterator[Finding]:
    for path, value in values_in(document.data):
        match plain_path(path), value:
            case ("keys",), None:
                message, advice = "keys is empty, so no client is let in", "write keys: {} if that is meant"
                yield warning(Code.INVALID_INPUT, message, advice, location=document.origin.locate(*path))
            case ("keys", _, "models"), None:
                message = "models is empty, so this key may use no model"
                advice = "remove the line to allow every model, or write models: [] if none is meant"
                yield warning(Code.INVALID_INPUT, message, advice, location=document.origin.locate(*path))
            case ("keys", _, "key"), _:
                yield from not_filled_in(value, document.origin.locate(*path), refuse=True)


def _empty_means_none(value: Any, path: KeyPath) -> object:
    """Commenting out the last item must take access away. Elsewhere, a key with no value counts as left out."""
    match plain_path(path), value:
        case ("keys",), None:
            return {}
        case ("keys", _, "models"), None:
            return []
    return value


def _twins(keys: Mapping[str, Key], origin: Origin) -> Iterator[Finding]:
    first: dict[str, int] = {}
    for position, (name, entry) in enumerate(keys.items(), 1):
        if (twin := first.setdefault(entry.key, position)) != position:
            message = f"entries {twin} and {position} have the same key, so their requests cannot be told apart"
            yield error(Code.INVALID_INPUT, message, location=origin.locate("keys", name, "key"))


def _is_secret(name: str, keys: Mapping[str, Key]) -> bool:
    """Whether an entry's name holds a key, or has changed places with its own."""
    secrets = (each.key for each in keys.values())
    holds_one = any(name == secret or (len(secret) >= SHORTEST_SAFE_KEY and secret in name) for secret in secrets)
    return holds_one or (looks_like_a_key(name) and not looks_like_a_key(keys[name].key))
