"""Telling a secret from other text."""

import re

from moorage.spec.document import KeyPath, Origin, plain_key, plain_path

_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{16,}")


def holds_secret(path: KeyPath) -> bool:
    """Whether the value at this place of a moorage.yaml is never to be shown."""
    match plain_path(path):
        case ("models", _, "api_key") | ("models" | "nodes", _, "env", _):
            return True
    return False


def looks_like_a_key(text: str) -> bool:
    """Whether it has the usual prefix, or a long run of letters mixed with digits."""
    return text.startswith("sk-") or any(not run.isalpha() for run in _RANDOM_RUN.findall(text))


def secret_variables(origin: Origin, owner: tuple[str, str] | None = None) -> dict[str, str]:
    """The variables that were filled into secrets, with what they gave. An `owner` is such as ("models", "chat")."""

    def is_owned(path: KeyPath) -> bool:
        return owner is None or (len(path) > 1 and (plain_key(str(path[0])), str(path[1]).strip()) == owner)

    drawn = (used for path, used in origin.variables.items() if is_owned(path) and holds_secret(path))
    return {name: value for used in drawn for name, value in used.items()}
