"""Brings an arrangement that merely fits closer to what was asked for: narrow layouts, and `spread` or `pack`."""

from collections.abc import Sequence

from moorage.planning.layouts.layout import Placement
from moorage.planning.packing.bounds import overflows
from moorage.planning.packing.heuristic import TASTES, Arrangement, Effort, Need, Packer
from moorage.planning.packing.solver import solve
from moorage.planning.problem import Survive
from moorage.planning.room import Device, Room


def tidy(
    arrangement: Arrangement, needs: Sequence[Need], room: Room, survive: Survive, taste: str, effort: Effort
) -> Arrangement:
    arrangement = _one_by_one(arrangement, needs, room, survive, Packer(TASTES[taste], effort))
    return _on_fewest_cards(arrangement, needs, room, survive, effort) if taste == "pack" else arrangement


def _one_by_one(
    arrangement: Arrangement, needs: Sequence[Need], room: Room, survive: Survive, packer: Packer
) -> Arrangement:
    """Lift each replica, and put it down elsewhere if it is narrower there or, under `spread`, shares less."""
    menus = {need.name: need.menu for need in needs}
    left = room.after(*arrangement.placements)

    def flaws(placement: Placement, without_it: Room) -> tuple[int, ...]:
        shared = sum(bool(without_it.tenants[device]) for device in placement.devices)
        return *placement.layout.width, shared if packer.taste is TASTES["spread"] else 0

    for old in reversed(arrangement.placements):
        lifted = left.before(old)
        if not packer.effort or flaws(old, lifted) == (1, 1, 1, 0):
            continue
        new = packer.place(old.model, menus[old.model], lifted)
        if new and flaws(new, lifted) < flaws(old, lifted):
            staying = [new if each is old else each for each in arrangement.placements]
            if better := packer.arrange(needs, room, survive, staying):
                arrangement, left = better, lifted.after(new)
    return arrangement


def _on_fewest_cards(
    arrangement: Arrangement, needs: Sequence[Need], room: Room, survive: Survive, effort: Effort
) -> Arrangement:
    """Ask the solver for one card fewer, with no replica any wider, until it finds no way."""
    known = [*arrangement.placements, *(each for standby in arrangement.standbys for each in standby.placements)]
    layouts = [list(dict.fromkeys(each.layout for each in known if each.model == need.name)) for need in needs]
    roomiest_first = sorted((at for at in room.free if at.gpu is not None), key=lambda at: -room.free[at])
    while effort and (fewer := len(_cards_of(arrangement)) - 1) > 0:
        if overflows(needs, layouts, room.less({at: room.free[at] for at in roomiest_first[fewer:]})):
            break
        found = solve(needs, layouts, room, survive, effort, most_cards=fewer)
        if not isinstance(found, Arrangement) or _ranks_of(found) > _ranks_of(arrangement):
            break
        arrangement = found
    return arrangement


def _cards_of(arrangement: Arrangement) -> set[Device]:
    return {device for each in arrangement.placements for device in each.devices if device.gpu is not None}


def _ranks_of(arrangement: Arrangement) -> int:
    return sum(len(each.devices) for each in arrangement.placements)
