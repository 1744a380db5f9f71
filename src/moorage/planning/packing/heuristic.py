"""The fast way to place replicas: the largest first, each where it suits best, and never taken back."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from heapq import nsmallest
from itertools import groupby, islice
from typing import NamedTuple

from moorage.planning.layouts.layout import Layout, Part, Placement
from moorage.planning.layouts.menu import Menu
from moorage.planning.problem import Survive
from moorage.planning.room import Device, Room
from moorage.spec.cluster import Card

STEPS_FOR_A_TASK = 250_000
"""A step is about one look at one node."""

Cost = tuple[int, int, int]
Offer = tuple[Cost, tuple[Device, ...]]
Taste = Callable[[int, tuple[str, ...], str], Cost]
"""How little a model likes a device, given the bytes free there and its tenants."""

TASTES: dict[str, Taste] = {
    "spread": lambda free, tenants, model: (bool(tenants), model in tenants, -free),
    "pack": lambda free, tenants, model: (not tenants, 0, free if tenants else -free),
    "snug": lambda free, tenants, model: (0, 0, free),
}


class Need(NamedTuple):
    name: str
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
    largest_share: float = 1
    """Below 1, replicas that can be are cut into slices this thin, which leave fewer gaps."""
    _offers: dict[tuple[Layout, Part], dict[str, tuple[object, Offer | None]]] = field(default_factory=dict)
    """What each node last offered, and its stamp then. Most nodes do not change from one replica to the next."""
    _rankings: dict[tuple[str, Card], tuple[object, list[tuple[Cost, Device]]]] = field(default_factory=dict)

    def arrange(
        self, needs: Sequence[Need], room: Room, survive: Survive, staying: Sequence[Placement] = ()
    ) -> Arrangement | None:
        """Place what `staying` lacks around it, and find room for every standby."""
        self.effort.left -= len(needs) + len(staying)
        present = Counter(placement.model for placement in staying)
        missing = (need for need in needs for _ in range(need.replicas - present[need.name]))
        room = room.after(*staying)
        if (placed := self._place_all(missing, room)) is None:
            return None
        placements, room = (*staying, *placed), room.after(*placed)
        by_name, standbys = {need.name: need for need in needs}, []
        for need in (need for need in needs if need.replicas == 0):
            if (woken := self.place(need.name, need.menu, room)) is None:
                return None
            standbys.append(Standby(None, (woken,)))
        for lost, victims in losses(placements, survive).items():
            left = room.before(*victims).without(lost)
            if (moved := self._place_all([by_name[victim.model] for victim in victims], left)) is None:
                return None
            standbys.append(Standby(lost, moved))
        return Arrangement(placements, tuple(standbys))

    def _place_all(self, needs: Iterable[Need], room: Room) -> tuple[Placement, ...] | None:
        placements = []
        for need in needs:
            if (placement := self.place(need.name, need.menu, room)) is None:
                return None
            placements.append(placement)
            room = room.after(placement)
        return tuple(placements)

    def place(self, model: str, menu: Menu, room: Room) -> Placement | None:
        """One replica, in the best layout that there is room for."""
        for position, tier in enumerate(menu.tiers()):
            self.effort.left -= len(tier)
            # Worth its cost only once the best layouts have found no place.
            hopeful = [layout for layout in tier if not position or _may_fit(layout, room)]
            hopeful = [each for each in hopeful if each.given_share or (each.share or 0) <= self.largest_share]
            if found := [fit for each in hopeful if each.is_within_budget and (fit := self.fit(model, each, room))]:
                return min(found, key=lambda fit: fit[0])[1]
        return None

    def fit(self, model: str, layout: Layout, room: Room) -> tuple[tuple[int, ...], Placement] | None:
        """The best devices for this layout, and how little the model likes them."""
        taken: dict[str, Offer] = {}
        # The largest cards come last in a layout, and are the likeliest to be scarce.
        for part, copies in reversed(Counter(layout.parts).items()):
            offers = [each for each in self._offers_for(model, layout, part, room) if each[0] not in taken]
            if len(offers) < copies:
                return None
            taken = dict(nsmallest(copies, offers, key=lambda offer: offer[1][0])) | taken
        costs, devices = zip(*taken.values(), strict=True)
        first, *others = _sum(costs)
        return (first, len(set(layout.cards)), *others), Placement(model, layout, sum(devices, ()))

    def _offers_for(self, model: str, layout: Layout, part: Part, room: Room) -> Iterator[tuple[str, Offer]]:
        known = self._offers.setdefault((layout, part), {})
        self.effort.left -= 1 + len(layout.nodes) // 6
        for node in layout.nodes:
            stamp, offer = known.get(node, (None, None))
            # Where the model already has a replica, the offer is of no use to another model.
            is_own = model in room.tenants[_ram_of(node)]
            if stamp is not room.stamps[node] or (is_own and offer):
                offer = self._offer(model, layout, part, node, room)
                known[node] = (None if is_own and offer else room.stamps[node]), offer
            if offer:
                yield node, offer

    def _offer(self, model: str, layout: Layout, part: Part, node: str, room: Room) -> Offer | None:
        """The best devices on one node for one part of a layout."""
        self.effort.left -= 1
        free, tenants, ram = room.free, room.tenants, _ram_of(node)
        if free[ram] < layout.ram_take:
            return None
        chosen = [] if part[0] else [(self.taste(free[ram], tenants[ram], model), ram)] * len(part)
        for card, ranks in groupby(filter(None, part)):
            take = layout.card_takes[card]
            roomy = (each for each in self._ranked(model, node, card, room) if free[each[1]] >= take)
            chosen += islice(roomy, len([*ranks]))
        if len(chosen) < len(part):
            return None
        costs, devices = zip(*chosen, strict=True)
        first, second, third = _sum(costs)
        together = tenants[ram].count(model) if self.taste is TASTES["spread"] else 0
        return (first, second + together, third), devices

    def _ranked(self, model: str, node: str, card: Card, room: Room) -> list[tuple[Cost, Device]]:
        """A node's GPUs of one kind, the best first. All models that have no replica there rank them alike."""
        stamp, ranked = self._rankings.get((node, card), (None, []))
        is_own = model in room.tenants[_ram_of(node)]
        if is_own or stamp is not room.stamps[node]:
            gpus = room.cards[node].get(card, ())
            ranked = sorted([(self.taste(room.free[at], room.tenants[at], model), at) for at in gpus])
            self._rankings[node, card] = (None if is_own else room.stamps[node]), ranked
        return ranked


_ram_of = cache(Device)


def _may_fit(layout: Layout, room: Room) -> bool:
    ranks, free = len(layout.cards), room.free_on_cards
    return not free or (len(free) >= ranks and free[ranks - 1] >= min(layout.card_takes.values()))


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
