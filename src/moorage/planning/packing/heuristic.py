"""The fast way to place replicas: the largest first, each where it suits best, and never taken back."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moorage.planning.layouts.layout import Layout, Part, Placement
from moorage.planning.layouts.menu import Menu
from moorage.planning.problem import Survive
from moorage.planning.room import Device, Room

STEPS_FOR_A_TASK = 1_000_000
"""A step is about one look at one node."""

Cost = tuple[int, int, int]
Taste = Callable[[int, tuple[str, ...], str], Cost]
"""How little a model likes a device, given the bytes free there and its tenants."""

TASTES: dict[str, Taste] = {
    "spread": lambda free, tenants, model: (bool(tenants), model in tenants, -free),
    "pack": lambda free, tenants, model: (not tenants, 0, free if tenants else -free),
    "snug": lambda free, tenants, model: (0, 0, free),
}


class Need(NamedTuple):
    menu: Menu
    replicas: int
    """With none, the model must be able to start beside the others."""


class Standby(NamedTuple):
    """Replicas that are not running, and where they would go: after a loss, or when a `min: 0` model is called."""

    lost: Device | None
    placements: tuple[Placement, ...]


@dataclass(frozen=True)
class Arrangement:
    placements: tuple[Placement, ...]
    standbys: tuple[Standby, ...] = ()


@dataclass
class Effort:
    """Searches are bounded by steps and never by the clock, so that the same input gives the same plan."""

    left: int = STEPS_FOR_A_TASK

    def renew(self) -> None:
        self.left = STEPS_FOR_A_TASK

    def __bool__(self) -> bool:
        return self.left > 0


@dataclass(frozen=True)
class Packer:
    taste: Taste
    effort: Effort

    def arrange(
        self, needs: Sequence[Need], room: Room, survive: Survive, staying: Sequence[Placement] = ()
    ) -> Arrangement | None:
        """Place what `staying` lacks around it, and find room for every standby."""
        present = Counter(placement.model for placement in staying)
        missing = [need.menu for need in needs for _ in range(need.replicas - present[need.menu.name])]
        room = room.after(*staying)
        if (placed := self.place_all(missing, room)) is None:
            return None
        placements, room = (*staying, *placed), room.after(*placed)
        menus = {need.menu.name: need.menu for need in needs}
        standbys = []
        for need in needs:
            if need.replicas == 0:
                if (woken := self.place(need.menu, room)) is None:
                    return None
                standbys.append(Standby(None, (woken,)))
        for lost, victims in losses(placements, survive).items():
            left = room.before(*victims).without(lost)
            if (moved := self.place_all([menus[victim.model] for victim in victims], left)) is None:
                return None
            standbys.append(Standby(lost, moved))
        return Arrangement(placements, tuple(standbys))

    def place_all(self, menus: Iterable[Menu], room: Room) -> tuple[Placement, ...] | None:
        """One replica for each menu, in that order."""
        placements = []
        for menu in menus:
            if (placement := self.place(menu, room)) is None:
                return None
            placements.append(placement)
            room = room.after(placement)
        return tuple(placements)

    def place(self, menu: Menu, room: Room) -> Placement | None:
        """One replica, in the best layout that there is room for."""
        for tier in menu.tiers():
            options = [self.fit(menu.name, layout, room) for layout in tier if layout.is_within_budget]
            if found := [option for option in options if option]:
                return min(found, key=lambda option: option[0])[1]
        return None

    def fit(self, model: str, layout: Layout, room: Room) -> tuple[tuple[int, ...], Placement] | None:
        """The best devices for this layout, and how little the model likes them."""
        taken: dict[str, tuple[Cost, tuple[Device, ...]]] = {}
        # The largest cards come last in a layout, and are the likeliest to be scarce.
        for part, copies in reversed(Counter(layout.parts).items()):
            self.effort.left -= len(layout.nodes)
            offers = self._offers(model, layout, part, room, [node for node in layout.nodes if node not in taken])
            if len(offers) < copies:
                return None
            taken = dict(sorted(offers.items(), key=lambda offer: offer[1][0])[:copies]) | taken
        costs, devices = zip(*taken.values(), strict=True)
        first, *others = _sum(costs)
        return (first, len(set(layout.cards)), *others), Placement(model, layout, sum(devices, ()))

    def _offers(
        self, model: str, layout: Layout, part: Part, room: Room, nodes: list[str]
    ) -> dict[str, tuple[Cost, tuple[Device, ...]]]:
        """For each node with room for one part of the layout, the best devices there."""
        wanted = [(card, count, layout.card_takes[card]) for card, count in Counter(part).items() if card]
        free, tenants, offers = room.free, room.tenants, {}
        for node in nodes:
            ram = Device(node)
            if free[ram] < layout.ram_take:
                continue
            chosen = [] if wanted else [(self.taste(free[ram], tenants[ram], model), ram)] * len(part)
            for card, count, take in wanted:
                roomy = (at for at in room.cards[node].get(card, ()) if free[at] >= take)
                chosen += sorted([(self.taste(free[at], tenants[at], model), at) for at in roomy])[:count]
            if len(chosen) == len(part):
                costs, devices = zip(*chosen, strict=True)
                first, second, third = _sum(costs)
                apart = tenants[ram].count(model) if self.taste is TASTES["spread"] else 0
                offers[node] = (first, second + apart, third), devices
        return offers


def _sum(costs: Sequence[Cost]) -> Cost:
    first, second, third = map(sum, zip(*costs, strict=True))
    return first, second, third


def losses(placements: Iterable[Placement], survive: Survive) -> dict[Device, list[Placement]]:
    """Each node or card whose loss must be survived, and the replicas that would go with it."""
    victims: dict[Device, list[Placement]] = {}
    for placement in placements if survive else ():
        for device in placement.takes:
            if (device.gpu is None) == (survive == "node"):
                victims.setdefault(device, []).append(placement)
    return victims
