"""The file of clients' keys."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from moorage.spec.document import read_document
from moorage.spec.schema import Count, Name, OneOrMany, Section, Version, validate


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

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        owners: dict[str, str] = {}
        for name, entry in self.keys.items():
            if (owner := owners.setdefault(entry.key, name)) != name:
                raise ValueError(f"{owner} and {name} have the same key, so their requests cannot be told apart")
        return self


def load_keys(path: Path) -> dict[str, Key]:
    return validate(KeyFile, read_document(path)).keys
