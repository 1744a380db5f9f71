"""Did a request break its engines, or was it only there when they broke?

One fault proves nothing. A request that kills does so again, and in the same way.
"""

from collections.abc import Sequence
from enum import Enum, auto

MAX_FAULTS = 4


class Blame(Enum):
    INNOCENT = auto()
    DOUBTFUL = auto()
    """It killed the engine, unless another request on it is guilty."""
    GUILTY = auto()


def judge(progress: Sequence[int], unlike: int = 0, *, amid_faults: bool = False) -> Blame:
    """`progress` has, for each engine that broke under the request, the chunks of text that it had sent by then.

    `unlike` counts further engines, which failed in another way than these. `amid_faults` says that the
    model's engines were failing before the request came. Two alike may then be chance, so it takes a third.
    """
    *earlier, latest = progress
    needed = 2 if amid_faults else 1
    repeats = sum(abs(latest - before) <= max(1, before / 5) for before in earlier)
    if repeats >= needed or len(progress) + unlike >= MAX_FAULTS:
        return Blame.GUILTY
    # Stopped at the same point of its answer as before: so is a bystander that moved along with a killer.
    return Blame.DOUBTFUL if len(earlier) >= needed and latest <= 1 else Blame.INNOCENT
