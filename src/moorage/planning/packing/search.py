"""Whether a set of models fits, and where: by the heuristic first, and by the solver when that fails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from moorage.planning.layouts.layout import Layout, Placement
from moorage.planning.layouts.menu import Menu
from moorage.planning.layouts.pools import Pool, pools_for
from moorage.planning.layouts.wishes import AT_RISK, FLOOR, service_at
from moorage.planning.packing.bounds import outweighs, overflows
from moorage.planning.packing.heuristic import TASTES, Arrangement, Effort, Need, Packer
from moorage.planning.packing.program import NoPlan
from moorage.planning.packing.solver import solve
from moorage.planning.problem import Counts, Problem, Survive
from moorage.planning.room import Room, empty_room

Steps = Mapping[str, int]
"""For each model, a step between the wish and the floor."""


@dataclass(frozen=True)
class Solution:
    arrangement: Arrangement
    steps: Steps


class Search:
    def __init__(self, problem: Problem, effort: Effort | None = None) -> None:
        self.problem, self.config = problem, problem.config
        self.effort = Effort() if effort is None else effort
        self.room: Room = empty_room(problem.config, problem.cluster)
        self._pools: dict[tuple[str, tuple[str, ...]], tuple[Pool, ...]] = {}
        self._menus: dict[tuple[str, int], Menu] = {}
        self._alone: dict[tuple[str, int], Placement | None] = {}
        self._options: dict[Menu, list[Layout]] = {}

    def packer(self, taste: str = "spread") -> Packer:
        return Packer(TASTES[taste], self.effort)

    def menu(self, name: str, step: int) -> Menu:
        if (name, step) not in self._menus:
            model, shape = self.config.models[name], self.problem.shapes[name]
            if (key := (model.engine, model.gpu)) not in self._pools:
                self._pools[key] = pools_for(*key, self.problem.cluster, self.room)
            self._menus[name, step] = Menu(name, model, shape, self._pools[key], service_at(step, model, shape))
        return self._menus[name, step]

    def alone(self, name: str, step: int) -> Placement | None:
        """One replica with the whole cluster to itself."""
        if (name, step) not in self._alone:
            self._alone[name, step] = self.packer().place(self.menu(name, step), self.room)
        return self._alone[name, step]

    def any(
        self, counts: Counts, survive: Survive, *, around: Solution | None = None, safely: bool = True
    ) -> Solution | NoPlan:
        """Whether the models fit at all. With `safely`, margins are given up only when they must be."""
        for name in counts if len(counts) > 1 else ():
            if not self.alone(name, AT_RISK) and isinstance(lone := self.any({name: 1}, None), NoPlan):
                return lone
        floor = {name: FLOOR if self.alone(name, FLOOR) else AT_RISK for name in counts}
        if found := self.quick(counts, floor, survive, around=around):
            return found
        at_risk = dict.fromkeys(counts, AT_RISK)
        risky = self.quick(counts, at_risk, survive) or self.exact(counts, at_risk, survive)
        if isinstance(risky, NoPlan) or not safely or floor == at_risk:
            return risky
        safe = self.exact(counts, floor, survive)
        return safe if isinstance(safe, Solution) else risky

    def quick(
        self, counts: Counts, steps: Steps, survive: Survive, *, around: Solution | None = None, repack: bool = True
    ) -> Solution | None:
        """By the heuristic. It tries other tastes when the user's leaves a replica out, or wider than it need be."""
        if not all(self.alone(name, steps[name]) for name in counts):
            return None
        needs = self.needs(counts, steps)
        attempts: list[tuple[str, Sequence[Placement]]] = [
            (taste, ()) for taste in (self.config.placement, *TASTES) if repack
        ]
        if around:
            same = {name for name in counts if around.steps.get(name) == steps[name]}
            attempts.insert(
                0, (self.config.placement, _first(around.arrangement.placements, {name: counts[name] for name in same}))
            )
        found = []
        for taste, staying in dict.fromkeys(attempts):
            if arrangement := self.packer(taste).arrange(needs, self.room, survive, staying):
                found.append(Solution(arrangement, steps))
                if not any(self._detour(found[-1])):
                    break
        return min(found, key=self._detour, default=None)

    def exact(self, counts: Counts, steps: Steps, survive: Survive) -> Solution | NoPlan:
        """By the solver: first with each model's best layouts, which is quick, and then with all."""
        needs = self.needs(counts, steps)
        if outweighs(needs, self.room):
            return NoPlan.PROVED
        layouts = []
        for need in needs:
            if not self.effort:
                return NoPlan.UNDECIDED
            layouts.append(self.options(need.menu))
        found: Arrangement | NoPlan = NoPlan.PROVED
        if all(layouts) and not overflows(needs, layouts, self.room):
            narrow = [[each for each in options if each.width == options[0].width] for options in layouts]
            found = solve(needs, narrow, self.room, survive, self.effort)
            if isinstance(found, NoPlan) and narrow != layouts:
                found = solve(needs, layouts, self.room, survive, self.effort)
        if isinstance(found, Arrangement):
            return Solution(found, steps)
        return NoPlan.UNDECIDED if any(need.menu.is_cut_short for need in needs) else found

    def options(self, menu: Menu) -> list[Layout]:
        """The layouts worth the solver's time: those within the cards, less any that takes more than another."""
        if menu not in self._options:
            kept: list[Layout] = []
            for layout in menu.layouts:
                on_cards = all(take <= card.total_bytes for card, take in layout.card_takes.items())
                if layout.is_within_budget and on_cards and not any(_beats(each, layout) for each in kept):
                    kept.append(layout)
            self.effort.left -= sum(len(layout.stages) for layout in menu.layouts)
            self._options[menu] = kept
        return self._options[menu]

    def needs(self, counts: Counts, steps: Steps) -> list[Need]:
        """Those with the least choice of card first, and then the largest."""

        def order(name: str) -> tuple[int, int, str]:
            alone, pools = self.alone(name, steps[name]), self.menu(name, steps[name]).pools
            choice = sum(len(cards) * alike for pool in pools for cards, alike in pool.alike_nodes.items())
            return choice, -alone.layout.total_bytes if alone else 0, name

        return [Need(self.menu(name, steps[name]), counts[name]) for name in sorted(counts, key=order)]

    def _detour(self, solution: Solution) -> tuple[int, ...]:
        """The nodes, stages and ranks that it uses beyond what each replica would take alone."""
        extra = [0, 0, 0]
        for placement in solution.arrangement.placements:
            alone = self.alone(placement.model, solution.steps[placement.model]) or placement
            extra = [
                sum_ + own - least
                for sum_, own, least in zip(extra, placement.layout.width, alone.layout.width, strict=True)
            ]
        return tuple(extra)


def _first(placements: Iterable[Placement], counts: Counts) -> tuple[Placement, ...]:
    left = dict(counts)
    kept = []
    for placement in placements:
        if left.get(placement.model):
            left[placement.model] -= 1
            kept.append(placement)
    return tuple(kept)


def _beats(narrow: Layout, wide: Layout) -> bool:
    """Whether `narrow` fits on one of the nodes of `wide`, wherever that is, and takes no more of anything."""
    return (
        len(narrow.parts) == 1
        and narrow.nodes is wide.nodes
        and narrow.ram_take <= wide.ram_take
        and all(take <= wide.card_takes.get(card, 0) for card, take in narrow.card_takes.items())
        and any(all(narrow.cards.count(card) <= part.count(card) for card in narrow.cards) for part in wide.parts)
    )
