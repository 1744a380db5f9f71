"""Which running replicas must stop for a waiting one to have room. The planner and `admission` share this rule."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moorage.planning.room import Device


@dataclass(frozen=True)
class Footprint:
    id: str
    model: str
    demand: Mapping[Device, int]
    is_serving: bool


def shortage(demand: Mapping[Device, int], free: Mapping[Device, int]) -> dict[Device, int]:
    """The bytes that are missing on each device."""
    return {device: size - free.get(device, 0) for device, size in demand.items() if size > free.get(device, 0)}


def in_the_way(
    missing: Mapping[Device, int], holders: Iterable[Footprint], spare: Mapping[str, int]
) -> list[Footprint] | None:
    """Those whose room makes up what is missing, with none to spare; None when all of them would not be enough.

    Those that do not serve go first, and then those that their models can spare. The order of `holders` has no part.
    """
    there = (each for each in holders if each.demand.keys() & missing.keys())
    chosen = sorted(there, key=lambda it: (it.is_serving, spare.get(it.model, 0) <= 0, it.id))
    surplus = {device: sum(each.demand.get(device, 0) for each in chosen) - size for device, size in missing.items()}
    if any(size < 0 for size in surplus.values()):
        return None
    needed = []
    for one in reversed(chosen):
        if all(one.demand.get(device, 0) <= size for device, size in surplus.items()):
            surplus = {device: size - one.demand.get(device, 0) for device, size in surplus.items()}
        else:
            needed.append(one)
    return needed[::-1]


def below_minimum(stopping: Iterable[Footprint], spare: Mapping[str, int]) -> list[Footprint]:
    """Those of them that their models cannot spare. `spare` counts each model's serving replicas above its minimum."""
    left, short = Counter(spare), []
    for one in (each for each in stopping if each.is_serving):
        left[one.model] -= 1
        if left[one.model] < 0:
            short.append(one)
    return short


class Roll(NamedTuple):
    order: list[Footprint]
    """That in which the new replicas take their room. In another, one may take what the rest need to get on."""
    forced: list[Footprint]
    """The displaced replicas that must stop though their model cannot spare them."""


def play_through(
    added: Sequence[Footprint], displaced: Sequence[Footprint], free: Mapping[Device, int], spare: Mapping[str, int]
) -> Roll:
    """`free` is the room while all of `displaced` still run."""
    if not displaced:
        return Roll(list(added), [])
    room, left = Counter(free), Counter(spare)
    waiting, running = list(added), list(displaced)
    order, forced = list[Footprint](), list[Footprint]()
    while waiting:
        options = [(each, in_the_way(shortage(each.demand, room), running, left) or []) for each in waiting]
        # All that have room start together. Otherwise, the one that costs least.
        batch = [(each, way) for each, way in options if not way]
        for one, stopping in batch or [min(options, key=lambda it: (len(below_minimum(it[1], left)), len(it[1])))]:
            if not stopping and shortage(one.demand, room) and in_the_way(shortage(one.demand, room), running, left):
                continue  # Another of this batch has taken the room.
            forced += below_minimum(stopping, left)
            for gone in stopping:
                running.remove(gone)
                room.update(gone.demand)
                left[gone.model] -= gone.is_serving
            waiting.remove(one)
            order.append(one)
            room.subtract(one.demand)
            left[one.model] += 1
    return Roll(order, forced)
