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


def judge(progress: Sequence[int], unlike: int = 0) -> Blame:
    """`progress` has, for each engine that broke under the request, the chunks of text that it had sent by then.

    `unlike` counts further engines, which failed in another way than these.
    """
    *earlier, latest = progress
    is_repeated = any(abs(latest - before) <= max(1, before / 5) for before in earlier)
    if is_repeated or len(progress) + unlike >= MAX_FAULTS:
        return Blame.GUILTY
    # Stopped at the same point of its answer as before: so is a bystander that moved along with a killer.
    return Blame.DOUBTFUL if earlier and latest <= 1 else Blame.INNOCENT
