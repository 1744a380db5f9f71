"""How each engine, release by release, spends memory and fills in what is left out."""

import re
from dataclasses import dataclass
from typing import Literal

from moorage.spec.findings import Code, InputError, error

Engine = Literal["vllm", "builtin"]
NEWEST_VLLM = "0.33.0"


@dataclass(frozen=True)
class Profile:
    engine: Engine
    version: str
    gpu_memory_utilization: float = 0.92
    """The share of a card that the engine takes when it is given none."""


def profile_for(engine: Engine, version: str | None = None) -> Profile:
    if not re.match(r"v?\d+\.\d+", version or NEWEST_VLLM):
        raise InputError(error(Code.INVALID_INPUT, f"expected a release such as {NEWEST_VLLM}"))
    return Profile(engine, version or NEWEST_VLLM)
