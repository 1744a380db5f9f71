"""The shape of a script."""

from dataclasses import dataclass, field

from moorage.formats.words import Word


@dataclass
class Simple:
    words: list[Word] = field(default_factory=list)
    items: list[Word] | None = None
    """What is in the brackets of `NAME=(...)`."""
    document: Word | None = None
    literal_document: bool = False
    output: Word | None = None


@dataclass(frozen=True)
class Chain:
    """Commands joined by `&&`, `||` and `|`, each with the operator before it."""

    links: list[tuple[str, "Node"]]
    background: bool


@dataclass(frozen=True)
class Block:
    body: list[Chain]
    subshell: bool = False


@dataclass(frozen=True)
class If:
    condition: Block
    then: Block
    otherwise: "Node"


@dataclass(frozen=True)
class Loop:
    condition: Block
    body: Block
    until: bool


@dataclass(frozen=True)
class For:
    name: Word
    values: list[Word]
    body: Block


@dataclass(frozen=True)
class Case:
    subject: Word
    arms: list[tuple[list[Word], Block]]


@dataclass(frozen=True)
class Function:
    name: str
    body: "Node"


Node = Simple | Block | If | Loop | For | Case | Function
