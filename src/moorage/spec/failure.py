"""Why an engine did not start, or stopped serving."""

from dataclasses import dataclass

from moorage.spec.findings import Code
from moorage.spec.measurement import Measurement


@dataclass(frozen=True)
class WouldFit:
    """What an engine's error says would get past it. Any one of these is enough."""

    max_model_len: int | None = None
    """At most."""
    max_num_seqs: int | None = None
    """At most."""
    max_num_batched_tokens: int | None = None
    """At least."""
    gpu_memory_utilization: float | None = None
    """At most."""
    more_bytes: int | None = None
    """At least this much more in each rank's budget."""


@dataclass(frozen=True)
class Failure:
    code: Code
    summary: str
    advice: str | None = None
    quote: str = ""
    """The line of the log that shows it."""
    line: int | None = None
    would_fit: WouldFit = WouldFit()
    measured: Measurement | None = None
    """The figures in the same log."""
